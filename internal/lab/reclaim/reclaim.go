// Package reclaim takes back the mounts and block devices of a node whose processes are dead.
// It reads only /proc and /sys, as a look at a dead volume's files can hang.
package reclaim

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Owner says what to take back.
type Owner struct {
	// Dir owns the mounts below it, and the loop devices whose files are below it.
	Dir string
	// FSID owns the kernel's RBD mappings of that cluster; with Addresses, only those made from one of them.
	FSID      string
	Addresses []netip.Addr
}

type device struct {
	name    string // loop3, rbd0
	number  string // major:minor
	backing string // of a loop device
	client  string // of an RBD mapping
}

// RBDClients lists the Ceph addresses of the owner's kernel mappings.
func (o Owner) RBDClients() []string {
	var clients []string
	for _, dev := range o.rbdDevices() {
		clients = append(clients, dev.client)
	}
	return clients
}

// DropRBD forces out the owner's kernel mappings and their mounts. It waits for Ceph to answer their last requests.
func (o Owner) DropRBD(ctx context.Context) error {
	devices := o.rbdDevices()
	if len(devices) == 0 {
		return nil
	}
	control := "/sys/bus/rbd/remove_single_major"
	if _, missing := os.Stat(control); missing != nil {
		control = "/sys/bus/rbd/remove"
	}
	done := make(chan error, 1)
	go func() {
		var err error
		for _, dev := range devices {
			request := []byte(strings.TrimPrefix(dev.name, "rbd") + " force")
			if e := os.WriteFile(control, request, 0o200); e != nil && !errors.Is(e, unix.ENOENT) {
				err = errors.Join(err, fmt.Errorf("unmap %s: %w", dev.name, e))
			}
		}
		done <- errors.Join(err, unmountDevices(devices))
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("unmap %s: %w", devices[0].name, ctx.Err())
	}
}

// All removes the owner's loop devices, every mount of them wherever it is, and every mount below Dir.
// A device that a process outside the lab holds open goes when that process closes it.
func (o Owner) All(ctx context.Context) error {
	devices := o.devices()
	err := unmountDevices(devices)
	for _, dev := range slices.Backward(devices) {
		if dev.backing != "" {
			err = errors.Join(err, dev.detachLoop(ctx))
		}
	}
	return errors.Join(err, unmountAll(func(m *mountinfo.Info) bool { return below(o.Dir, m.Mountpoint) }))
}

// devices lists each device before those that are stacked on it.
func (o Owner) devices() []device {
	owned := o.rbdDevices()
	var others []device
	paths, _ := filepath.Glob("/sys/block/loop*")
	for _, path := range paths {
		dev := device{name: filepath.Base(path), number: attribute(path, "dev"), backing: attribute(path, "loop/backing_file")}
		if below(o.Dir, dev.backing) {
			owned = append(owned, dev)
		} else {
			others = append(others, dev)
		}
	}
	for _, dev := range others {
		if slices.ContainsFunc(owned, func(d device) bool { return dev.backing == "/dev/"+d.name }) {
			owned = append(owned, dev)
		}
	}
	return owned
}

func (o Owner) rbdDevices() []device {
	var owned []device
	paths, _ := filepath.Glob("/sys/bus/rbd/devices/*")
	for _, path := range paths {
		if o.FSID == "" || attribute(path, "cluster_fsid") != o.FSID {
			continue
		}
		endpoint, _, _ := strings.Cut(attribute(path, "client_addr"), "/")
		client, _ := netip.ParseAddrPort(endpoint)
		if len(o.Addresses) == 0 || slices.Contains(o.Addresses, client.Addr()) {
			owned = append(owned, device{
				name:   "rbd" + filepath.Base(path),
				number: attribute(path, "major") + ":" + attribute(path, "minor"),
				client: attribute(path, "client_addr"),
			})
		}
	}
	return owned
}

// mountedAt reports whether m is a filesystem on the device, or a bind mount of its device file.
func (d device) mountedAt(m *mountinfo.Info) bool {
	if fmt.Sprintf("%d:%d", m.Major, m.Minor) == d.number {
		return true
	}
	return m.Root == "/"+d.name && (m.FSType == "devtmpfs" || m.FSType == "tmpfs") && m.Mountpoint != "/dev/"+d.name
}

func (d device) detachLoop(ctx context.Context) error {
	stillOurs := func() bool { return attribute("/sys/block/"+d.name, "loop/backing_file") == d.backing }
	fd, err := unix.Open("/dev/"+d.name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		// Checked while it is open: the unmount may have freed the device, and someone else may have taken it.
		if stillOurs() {
			err = unix.IoctlSetInt(fd, unix.LOOP_CLR_FD, 0)
		}
		_ = unix.Close(fd)
	}
	if err != nil && !errors.Is(err, unix.ENXIO) {
		return fmt.Errorf("detach /dev/%s: %w", d.name, err)
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	for stillOurs() && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}

func unmountDevices(devices []device) error {
	return unmountAll(func(m *mountinfo.Info) bool {
		return slices.ContainsFunc(devices, func(d device) bool { return d.mountedAt(m) })
	})
}

func unmountAll(match func(*mountinfo.Info) bool) error {
	var failure error
	// The table is read again after each pass: others change it meanwhile, and one mount can hide another.
	for range 20 {
		mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return !match(m), false })
		if err != nil || len(mounts) == 0 {
			return err
		}
		failure = fmt.Errorf("%s is still mounted", mounts[0].Mountpoint)
		for _, m := range slices.Backward(mounts) {
			if err := unix.Unmount(m.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
				failure = fmt.Errorf("unmount %s: %w", m.Mountpoint, err)
			}
		}
	}
	return failure
}

func below(dir, path string) bool { return strings.HasPrefix(path, dir+"/") }

func attribute(dir, name string) string {
	text, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSuffix(string(text), "\n")
}
