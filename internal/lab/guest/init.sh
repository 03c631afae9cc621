#!/boot/busybox sh
# The first process of a lab guest. The root stays in memory; programs come from the host's /usr.
# NODE is set on the kernel's command line.
# shellcheck shell=dash
set -eu
bb=/boot/busybox
trap '$bb reboot -f' EXIT # ends QEMU, with the cause and no panic at the end of its log

share() { # TAG PATH OPTIONS
	$bb mkdir -p "$2"
	$bb mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}

$bb mkdir -p /proc /sys /dev /run/lock /tmp /var/tmp /lab
$bb mount -t devtmpfs dev /dev
exec </dev/null >/dev/console 2>&1
$bb mount -t proc proc /proc
$bb mount -t sysfs sys /sys
# As on a Kubernetes node, whatever uses a volume is in a cgroup that can be given I/O limits.
$bb mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo +io >/sys/fs/cgroup/cgroup.subtree_control
$bb mkdir /sys/fs/cgroup/pods
echo $$ >/sys/fs/cgroup/pods/cgroup.procs
$bb ln -s /proc/self/fd /dev/fd
$bb hostname "$NODE"
while read -r module; do
	$bb insmod "/boot/$module" || echo "cannot load $module"
done </boot/modules

share usr /usr ro,cache=loose
share etc /etc ro,cache=loose
for name in bin sbin lib lib64; do
	$bb ln -s usr/$name /$name
done

# The lab's folder has the same path as on the host, and is not cached, so that failpoints and keys change at once.
share lab /lab cache=none
dir=$($bb cat "/lab/run/$NODE/guest/dir")
$bb mkdir -p "$dir"
$bb mount --move /lab "$dir"
cd "$dir/run"
share bin bin ro,cache=loose
$bb mount -t ext4 -o dirsync /dev/vda "$NODE/disk"

PATH=/usr/sbin:/usr/bin
export PATH
/usr/bin/ip -batch "$NODE/guest/network"
: >"$NODE/guest/booted"
# Not exec: this shell reaps the mappers that a killed plugin leaves behind.
bin/palisade-lab agent --listen=tcp::7000 --forward=tcp::7001=unix:/run/csi.sock
