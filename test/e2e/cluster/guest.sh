#!/boot/busybox sh
# The first process of a node that has a kernel of its own. SHARED is set on the kernel's command line.
# shellcheck shell=dash
set -eu
bb=/boot/busybox

# Runc cannot pivot away from the kernel's first root, so the machine runs on a copy of that mount.
if [ "${1:-}" != rooted ]; then
	$bb mkdir /copy
	$bb mount --bind / /copy
	cd /copy
	$bb mount --move . /
	exec $bb chroot . /init rooted
fi
trap '$bb reboot -f' EXIT

share() { # TAG PATH OPTIONS
	$bb mkdir -p "$2"
	$bb mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}

$bb mkdir -p /proc /sys /dev /run /tmp /var/lib /var/log
$bb mount -t devtmpfs dev /dev
exec </dev/null >/dev/console 2>&1
$bb mount -t proc proc /proc
$bb mount -t sysfs sys /sys
$bb mount -t cgroup2 cgroup2 /sys/fs/cgroup
$bb mount -t tmpfs run /run
while read -r module; do
	$bb insmod "/boot/$module" || echo "cannot load $module"
done </boot/modules

share usr /usr ro,cache=loose
share etc /etc ro,cache=loose
share programs /programs ro,cache=loose
share shared "$SHARED" cache=none
for name in bin sbin lib lib64; do
	$bb ln -s usr/$name /$name
done
$bb mount -t ext4 /dev/vda /var/lib
$bb mount --make-rshared /
$bb cp /proc/sys/kernel/random/boot_id /var/lib/kubelet/boot_id

export PATH=/usr/sbin:/usr/bin:/programs
$bb sh -e "$SHARED/$NODE/start"
while :; do $bb sleep 3600 & wait; done # reaps orphans meanwhile
