#!/bin/bash
# The parts of a Ceph that runs on the nodes themselves. DIR, which all of them see, holds its ceph.conf.
#
# ROOT is where Ceph is installed: / or a root that scripts/ceph-root made. It needs a mount namespace of its own.
#
#   own-ceph.sh ROOT DIR plan ADDRESS... | mon ID | osd ID ADDRESS | pool | mgr | mds | filesystem
set -euo pipefail
[ "$1" = / ] || mount --bind "$1/usr" /usr
cd "$2"
export CEPH_CONF=$PWD/ceph.conf
verb=$3
shift 3

case $verb in
  plan)
    ceph-authtool --create-keyring keyring --gen-key -n mon. --cap mon 'allow *'
    ceph-authtool keyring --gen-key -n client.admin --cap mon 'allow *' --cap osd 'allow *' --cap mgr 'allow *'
    ceph-authtool keyring --gen-key -n mgr.a --cap mon 'allow profile mgr' --cap osd 'allow *' --cap mds 'allow *'
    ceph-authtool keyring --gen-key -n mds.a --cap mon 'allow profile mds' --cap osd 'allow *' --cap mds allow
    id=0 monitors=()
    for address; do
      monitors+=(--addv "m$id" "[v2:$address:3300,v1:$address:6789]")
      ceph-authtool keyring --gen-key -n "osd.$id" --cap mon 'allow profile osd' --cap osd 'allow *'
      id=$((id + 1))
    done
    monmaptool --create --fsid "$(ceph-conf fsid)" "${monitors[@]}" monmap
    ;;
  mon)
    [ -d /var/lib/ceph-mon ] || ceph-mon --mkfs -i "m$1" --monmap monmap --keyring keyring
    exec ceph-mon -f -i "m$1"
    ;;
  osd)
    uuid=00000000-0000-4000-8000-00000000000$1
    mkdir -p /var/lib/ceph-osd
    ceph osd create "$uuid" "$1"
    ceph-osd -i "$1" --mkfs --osd-uuid "$uuid" --no-mon-config
    # Debian 13's Ceph looks for its classes relative to the working folder.
    exec ceph-osd -f -i "$1" --public-addr "$2" --osd-class-dir /usr/lib/*/rados-classes
    ;;
  pool) # as docs/install.md has it
    ceph osd pool create rbd 8
    rbd pool init rbd
    ceph auth get-or-create client.palisade mon 'profile rbd, allow command "osd blocklist"' osd 'profile rbd pool=rbd' >/dev/null
    ceph auth get-key client.palisade >userKey
    ;;
  mgr | mds) # without its admin socket, a daemon answers no command
    exec "ceph-$verb" -f -i a --admin-socket "/run/$verb.asok"
    ;;
  filesystem) # with the two keys that Rook makes for it
    for pool in metadata data; do ceph osd pool create "myfs-$pool" 8; done
    ceph fs new myfs myfs-metadata myfs-data
    ceph auth get-or-create client.csi-cephfs-provisioner mon 'allow r, allow command "osd blocklist"' \
      mgr 'allow rw' mds 'allow *' osd 'allow rw tag cephfs metadata=*' >/dev/null
    ceph auth get-or-create client.csi-cephfs-node mon 'allow r' \
      mgr 'allow rw' mds 'allow rw' osd 'allow rw tag cephfs *=*' >/dev/null
    for user in csi-cephfs-provisioner csi-cephfs-node; do ceph auth get-key "client.$user" >"$user"; done
    ;;
esac
