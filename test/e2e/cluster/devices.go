package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// devices is what a host has in the shared kernel that a real power cut would take along. They are held open, so
// that their numbers cannot pass to someone else before they are released.
type devices struct {
	fuseAborts []*os.File
	loops      []*os.File
}

func (h *Host) findDevices() (devices, error) {
	var found devices
	mounts, err := h.Mounts()
	if err != nil {
		return found, err
	}
	owned := map[uint64]bool{}
	for _, m := range mounts {
		if !isFUSE(m) {
			continue
		}
		owned[unix.Mkdev(uint32(m.Major), uint32(m.Minor))] = true
		if abort, err := os.OpenFile(h.cluster.path("fusectl", strconv.Itoa(m.Minor), "abort"), os.O_WRONLY, 0); err == nil {
			found.fuseAborts = append(found.fuseAborts, abort)
		}
	}

	// The second pass finds the loop devices that the kubelet stacks on raw block volumes.
	for range 2 {
		paths, _ := filepath.Glob("/dev/loop[0-9]*")
		for _, path := range paths {
			if loop := openIfOwned(path, owned); loop != nil {
				found.loops = append(found.loops, loop)
			}
		}
	}
	return found, nil
}

// openIfOwned opens a loop device that is backed by an owned filesystem or device, and marks it as owned too.
func openIfOwned(path string, owned map[uint64]bool) *os.File {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || owned[stat.Rdev] {
		return nil
	}
	loop, err := os.Open(path)
	if err != nil {
		return nil
	}
	status, err := unix.IoctlLoopGetStatus64(int(loop.Fd()))
	if err != nil || !owned[status.Device] && !owned[status.Rdevice] {
		_ = loop.Close()
		return nil
	}
	owned[stat.Rdev] = true
	return loop
}

// abortFUSE fails all requests in flight, which would otherwise keep the dying host's processes from ending.
func (d devices) abortFUSE() {
	for _, abort := range d.fuseAborts {
		_, _ = abort.WriteString("1") // The connection may be gone already.
		_ = abort.Close()
	}
}

func (d devices) detachLoops() error {
	var errs []error
	for _, loop := range d.loops {
		if err := unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
			errs = append(errs, fmt.Errorf("detach %s: %w", loop.Name(), err))
		}
		errs = append(errs, loop.Close())
	}
	return errors.Join(errs...)
}

// Mounts returns the host's mount table.
func (h *Host) Mounts() ([]*mountinfo.Info, error) {
	table, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", h.pid))
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMountsFromReader(table, nil)
	return mounts, errors.Join(err, table.Close())
}
