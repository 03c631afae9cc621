#!/bin/bash
# One simulated machine: its own namespaces and cgroups on the real machine's kernel and programs.
#
#   host.sh boot  DIR              runs the machine until its standard input closes or its pid 1 is killed
#   host.sh enter DIR COMMAND...   runs a command on it
#   host.sh clear DIR              removes its cgroups
#
# DIR/lib and DIR/log are its disk: they become /var/lib and /var/log, and outlast a reboot.
set -euo pipefail
verb=$1 dir=$2
shift 2
name=${dir##*/}
hierarchies="cpu cpuacct cpuset memory devices freezer blkio pids systemd"

# The machine's cgroups are children of the caller's, so the caller's limits still apply.
cgroup_of() {
  local cluster=${dir%/*}
  echo "/sys/fs/cgroup/$1$(sed -nE "s/^[0-9]+:([^:]*[,=])?$1(,[^:]*)?://p" /proc/self/cgroup)/${cluster##*/}-$name"
}

join_cgroups() {
  local group
  while read -r group; do echo $$ >"$group/cgroup.procs"; done <"$dir/cgroups"
}

boot() {
  local hierarchy group file
  mkdir -p "$dir"/{lib,log}
  for hierarchy in $hierarchies; do
    group=$(cgroup_of "$hierarchy")
    mkdir -p "$group"
    [ "$hierarchy" != cpuset ] || for file in cpus mems; do cat "$group/../cpuset.$file" >"$group/cpuset.$file"; done
    echo "$group"
  done >"$dir/cgroups"
  # By default a whole machine would get as much CPU as one thread of whatever else runs here.
  echo 8192 >"$(cgroup_of cpu)/cpu.shares"
  join_cgroups
  exec unshare --mount --uts --ipc --net --cgroup --pid --fork --kill-child --propagation private "$0" init "$dir"
}

init() {
  local outer_pid hierarchy setting file options
  read -r outer_pid _ </proc/self/stat
  hostname "$name"
  mount -t proc proc /proc
  mount -t sysfs sysfs /sys
  mount -t tmpfs run /run
  mount --bind "$dir/lib" /var/lib
  mount --bind "$dir/log" /var/log

  mount -t tmpfs cgroups /sys/fs/cgroup
  for hierarchy in $hierarchies; do
    options=$(sed -nE "s/^[0-9]+:(([^:]*[,=])?$hierarchy(,[^:]*)?):.*/\1/p" /proc/self/cgroup)
    mkdir "/sys/fs/cgroup/$hierarchy"
    mount -t cgroup -o "${options/name=/none,name=}" cgroup "/sys/fs/cgroup/$hierarchy"
  done

  # The kubelet would set these for the whole real machine. Show it the values it wants instead.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done

  # Containers mount a /proc of their own, so the driver gets this boot's id as a file in the kubelet's folder.
  mkdir -p /var/lib/kubelet
  cat /proc/sys/kernel/random/uuid >/var/lib/kubelet/boot_id
  mount --bind /var/lib/kubelet/boot_id /proc/sys/kernel/random/boot_id

  mount --make-rshared /
  ip link set lo up
  echo "$outer_pid"
  # While it waits here, pid 1 reaps orphans.
  cat >/dev/null
}

case $verb in
  boot | init) "$verb" ;;
  enter)
    join_cgroups
    exec nsenter --target "$(<"$dir/pid")" --mount --uts --ipc --net --cgroup --pid "$@"
    ;;
  clear)
    while read -r group; do [ ! -d "$group" ] || find "$group" -depth -type d -delete; done <"$dir/cgroups"
    ;;
esac
