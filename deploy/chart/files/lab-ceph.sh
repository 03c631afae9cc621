#!/bin/bash
# One monitor, OSD, manager and MDS, with their state in /data. Every step can be interrupted and run again.
# The chart sets ADDRESS, POOLS, SIZE and DEVICE, and puts the keys of the controller and the nodes in /key.
# With the argument admit-nodes it only gives the nodes' key to a Ceph that is running, and needs only POOLS.
# It must also run on Ceph 18: after an upgrade of the chart, the old pod restarts with this script and its old image.
set -euo pipefail
umask 077
[ "${1-}" != admit-nodes ] || ADDRESS=$(cat /data/address 2>/dev/null || true)
monitor="[v2:$ADDRESS:3300,v1:$ADDRESS:6789]"
read -r _ _ version _ release_name _ < <(ceph-mon --version)
release=${version%%.*}
filesystem=shared

# remember FILE COMMAND... prints what the command printed when it first ran.
remember() {
  [ -s "$1" ] || { "${@:2}" >"$1" && sync "$1"; }
  cat "$1"
}

configure() {
  mkdir -p /etc/ceph /run/ceph
  cat >/etc/ceph/ceph.conf <<CONF
[global]
fsid = $(remember /data/fsid cat /proc/sys/kernel/random/uuid)
mon_host = $monitor
public_addr = $ADDRESS
log_file = ""
mon_cluster_log_file = ""
auth_allow_insecure_global_id_reclaim = false
mon_allow_pool_size_one = true
mon_warn_on_pool_no_redundancy = false
mon_data_avail_crit = 1
osd_pool_default_size = 1
# With one replica, a placement group whose read lease runs out, as under a stalled OSD, can stay laggy for ever.
osd_pool_default_read_lease_ratio = 10000
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
[client]
keyring = /data/keyring
[mon]
mon_data = /data/mon
[mgr]
mgr_data = /run/ceph/mgr
mgr_module_path = /run/ceph/mgr/modules
[mds]
mds_data = /run/ceph/mds
mds_cache_memory_limit = 256M
[osd]
osd_data = /data/osd
osd_memory_target = 1G
osd_op_queue = wpq # the default scheduler benchmarks the disk at every start
CONF
}

create_monitor() {
  rm -rf /data/mon /data/keyring
  ceph-authtool --create-keyring /data/keyring --gen-key -n mon. --cap mon 'allow *'
  ceph-authtool /data/keyring --gen-key -n client.admin --cap mon 'allow *' --cap osd 'allow *' --cap mgr 'allow *'
  monmaptool --create --clobber --addv a "$monitor" --fsid "$(</data/fsid)" /run/ceph/monmap
  # The driver's key is of the older type, aes, which krbd needs before Linux 7.0.
  ((release < 20)) || monmaptool --auth-allowed-ciphers=aes,aes256k /run/ceph/monmap
  ceph-mon --mkfs -i a --monmap /run/ceph/monmap --keyring /data/keyring
  echo "$ADDRESS" >/data/address
  sync -f /data
}

move_monitor() {
  ceph-mon -i a --extract-monmap /run/ceph/monmap
  monmaptool --rm a /run/ceph/monmap
  monmaptool --addv a "$monitor" /run/ceph/monmap
  ceph-mon -i a --inject-monmap /run/ceph/monmap
  echo "$ADDRESS" >/data/address
}

# claim_device refuses a disk that holds anything, unless an interrupted create_osd put it there.
claim_device() {
  [ -b "$DEVICE" ] || { echo "lab.device $DEVICE is not a block device" >&2; exit 1; }
  if [ "$(cat /data/device 2>/dev/null)" != "$DEVICE" ] && blkid --probe "$DEVICE"; then
    echo "lab.device $DEVICE is not empty: choose another, or erase it with wipefs" >&2
    exit 1
  fi
  echo "$DEVICE" >/data/device
  dd if=/dev/zero of="$DEVICE" bs=1M count=1 conv=fsync status=none
}

create_osd() {
  local uuid
  uuid=$(remember /data/osd-uuid cat /proc/sys/kernel/random/uuid)
  rm -rf /data/osd
  mkdir /data/osd
  if [ -n "$DEVICE" ]; then
    claim_device
    ln -s "$DEVICE" /data/osd/block
  else
    truncate --size "$SIZE" /data/osd/block
  fi
  ceph osd new "$uuid" 0
  ceph auth get-or-create osd.0 mon 'allow profile osd' mgr 'allow profile osd' osd 'allow *' -o /data/osd/keyring
  ceph-osd -i 0 --mkfs --osd-uuid "$uuid" --no-mon-config
  echo "$release" >/data/release
  sync -f /data
  touch /data/osd-created
}

# Data from Ceph 18 has keys and tickets of the type aes, which Ceph 20 reports as an error for its daemons.
renew_daemon_keys() {
  ceph mon set auth_preferred_cipher aes256k
  ceph mon set auth_service_cipher aes256k
  ceph auth rm mgr.a
  ceph auth rotate osd.0 >/dev/null
  ceph auth get osd.0 -o /data/osd/keyring
  sync /data/osd/keyring
}

# Ceph upgrades only from the two releases before its own, and goes by the one that is recorded here.
require_this_release() {
  until ceph osd metadata 0 2>/dev/null | grep "\"ceph_release\": \"$release_name\"" >/dev/null &&
    ceph osd require-osd-release "$release_name"; do
    kill -0 "$osd" # an OSD that has ended will never report
    sleep 1
  done
}

# caps_with SERVICE GRANT... prints the keyring's line for the caps that $entry has, and those grants too.
caps_with() {
  local grant grants
  grants=$(sed -n "s/^\s*caps $1 = \"\(.*\)\"$/\1/p" <<<"$entry")
  for grant in "${@:2}"; do
    [[ ", $grants," == *", $grant,"* ]] || grants+="${grants:+, }$grant"
  done
  echo "caps $1 = \"$grants\""
}

# read_user USER sets $entry to that user's keyring.
read_user() {
  ceph auth get-or-create "$1" >/dev/null # so that a failure of the next line is not taken for a new user
  entry=$(ceph auth get "$1")
}

osd_grants=()
for pool in $POOLS; do osd_grants+=("profile rbd pool=$pool"); done
osd_grants+=("allow rw pool=$filesystem-metadata namespace=csi" "allow rw tag cephfs data=$filesystem")

# The keys are imported at every start, because a reinstall makes new ones. Caps are only ever added, all in one
# step, so no client that is connected loses any.
admit_controller() {
  local user entry
  user=client.$(</key/userID)
  read_user "$user"
  ceph auth import -i - <<KEYRING
[$user]
key = $(</key/userKey)
$(caps_with mon 'profile rbd' 'allow command \"osd blocklist\"' 'allow r')
$(caps_with mgr 'allow rw')
$(caps_with mds 'allow *')
$(caps_with osd "${osd_grants[@]}")
KEYRING
}

# The nodes also get the pools that somebody has given the controller's user.
admit_nodes() {
  local user entry added_pools
  user=client.$(</key/nodeID)
  read_user "client.$(</key/userID)"
  mapfile -t added_pools < <(grep -o 'profile rbd pool=[^,"]*' <<<"$entry")
  read_user "$user"
  ceph auth import -i - <<KEYRING
[$user]
key = $(</key/nodeKey)
$(caps_with mon 'profile rbd' 'allow r')
$(caps_with mds 'allow rw')
$(caps_with osd "${osd_grants[@]}" "${added_pools[@]}")
KEYRING
}

monitor_listens() { [ -n "$ADDRESS" ] && timeout 10 bash -c ': <"/dev/tcp/$0/3300"' "$ADDRESS"; }

# admit_daemon TYPE CAPS... writes the key of the daemon TYPE.a. One that an earlier release made gets these caps.
admit_daemon() {
  mkdir -p "/run/ceph/$1" &&
    ceph auth get-or-create "$1.a" -o "/run/ceph/$1/keyring" &&
    ceph auth caps "$1.a" "${@:2}"
}

# The manager gets only the modules that CephFS needs, as each costs memory. Without them it still counts usage.
run_manager() {
  mkdir -p /run/ceph/mgr/modules
  ! has_cephfs || ln -sft /run/ceph/mgr/modules /usr/share/ceph/mgr/{*.py,volumes,orchestrator,status}
  admit_daemon mgr mon 'allow profile mgr' osd 'allow *' mds 'allow *' && ceph-mgr -f -i a
}

create_filesystem() {
  ceph osd pool create "$filesystem-metadata" 8 &&
    ceph osd pool create "$filesystem-data" 8 &&
    ceph fs new "$filesystem" "$filesystem-metadata" "$filesystem-data"
}

run_mds() {
  { ceph fs get "$filesystem" &>/dev/null || create_filesystem; } &&
    ceph auth caps client.admin mon 'allow *' osd 'allow *' mgr 'allow *' mds 'allow *' &&
    admit_daemon mds mon 'allow profile mds' mgr 'allow profile mds' osd 'allow *' mds allow &&
    ceph-mds -f -i a
}

# The image of Ceph 18 has no MDS.
has_cephfs() { command -v ceph-mds >/dev/null; }

# keep_running COMMAND is for what block volumes can do without: its end must not take the monitor and the OSD along.
keep_running() {
  while :; do
    "$1" || true
    echo "$1 has ended, and starts again" >&2
    sleep 5
  done
}

if [ "${1-}" = admit-nodes ]; then
  # A monitor that is just restarting may have the last release's script, which does not know this key.
  while [ -s /data/address ] && ((SECONDS < 60)) && ! monitor_listens; do sleep 2; done
  monitor_listens || { echo "the lab Ceph is not running, and takes the nodes' key when it starts"; exit; }
  configure
  admit_nodes
  exit
fi

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
trap exit TERM

configure
[ -s /data/address ] || [ -e /data/osd-created ] || create_monitor
[ "$(cat /data/address)" = "$ADDRESS" ] || move_monitor
ceph-mon -f -i a &
[ -e /data/osd-created ] || create_osd
data_release=$(cat /data/release 2>/dev/null || echo 18)
((release == data_release)) || renew_daemon_keys
ceph-osd -f -i 0 &
osd=$!
if ((release != data_release)); then
  require_this_release
  echo "$release" >/data/release
fi
for pool in $POOLS; do
  ceph osd pool create "$pool" 8
  ceph osd pool application enable "$pool" rbd
done
admit_controller
admit_nodes
touch /run/ceph/ready
keep_running run_manager &
if has_cephfs; then keep_running run_mds & fi
for check in MGR_MODULE_DEPENDENCY MGR_MODULE_ERROR; do ceph health mute $check --sticky; done

wait -n
echo "the monitor or the OSD has ended" >&2
exit 1
