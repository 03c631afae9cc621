#!/bin/bash
# The parts of a Ceph that runs on the nodes themselves. DIR, which all of them see, holds its ceph.conf.
#
#   own-ceph.sh DIR plan ADDRESS... | mon ID | osd ID ADDRESS | pool
set -euo pipefail
cd "$1"
export CEPH_CONF=$PWD/ceph.conf
verb=$2
shift 2

case $verb in
  plan)
    ceph-authtool --create-keyring keyring --gen-key -n mon. --cap mon 'allow *'
    ceph-authtool keyring --gen-key -n client.admin --cap mon 'allow *' --cap osd 'allow *'
    ceph-authtool keyring --gen-key -n client.palisade \
      --cap mon 'profile rbd, allow command "osd blocklist"' --cap osd 'profile rbd pool=rbd'
    ceph-authtool keyring -n client.palisade --print-key >userKey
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
    exec ceph-osd -f -i "$1" --public-addr "$2"
    ;;
  pool)
    ceph osd pool create rbd 8
    rbd pool init rbd
    ;;
esac
