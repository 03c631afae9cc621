package cephfs

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// abort ends the client under its users.
func (k Kernel) abort() error {
	mounted, err := k.At.isMounted()
	if err != nil {
		return err
	}
	if !mounted {
		return k.abortThroughPods()
	}
	switch force, err := k.prepareAbort(k.At.Path); {
	case err != nil:
		return err
	case force:
		return k.At.abort()
	}
	return k.At.detach(0)
}

// abortThroughPods reaches a client whose staging mount somebody has removed. The pods' mounts stay, and give errors.
func (k Kernel) abortThroughPods() error {
	mounts, err := filesystem.ReadMounts()
	for _, target := range k.Targets {
		if mounts.At(target) != k.At.Mounted {
			continue
		}
		if force, err := k.prepareAbort(target); !force {
			return err
		}
		// The kernel aborts the client first, and then finds the mount busy with this file.
		// If any of that fails, the blocklist still holds the client.
		if fd, err := unix.Open(target, unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
			_ = unix.Unmount(target, unix.MNT_FORCE)
			_ = unix.Close(fd)
		}
	}
	return err
}

// prepareAbort reports whether the mount at path may be forced away. If not, and with no error, it needs no force.
func (k Kernel) prepareAbort(path string) (force bool, _ error) {
	if err := k.shedDirtyPages(path); err != nil {
		return false, err
	}
	// After a forced unmount the kernel cannot release a file lock, and the last unmount then stops at a kernel BUG.
	if locked, err := k.At.Mounted.HasLocks(); !locked {
		return err == nil, err
	}
	if k.learnsOfFence(path) {
		return false, nil
	}
	return false, volume.ErrUnavailable.Errorf("a process holds a file lock on its CephFS mount, " +
		"and no MDS has refused that client yet: ending it now could crash the kernel")
}

// learnsOfFence has the client ask the MDS for a new session. Once it has been refused, it fails every request itself.
func (k Kernel) learnsOfFence(path string) bool {
	if status, _ := k.status(); !status.blocklisted && status.sessionEnded() {
		asked := make(chan struct{})
		go func() {
			defer close(asked)
			_ = unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &unix.Statx_t{})
		}()
		select {
		case <-asked:
		case <-time.After(3 * time.Second):
		}
	}
	status, _ := k.status()
	return status.blocklisted
}

// shedDirtyPages must come before a forced unmount. That frees only the pages of files that the client still has in a
// session. It strands any others, and the last unmount then stops at a kernel BUG. Here the OSDs refuse them instead.
func (k Kernel) shedDirtyPages(path string) error {
	// The first is for a client that still has its session, where the forced unmount ends a write that waits for Ceph.
	const patience, patienceWithoutSession = 3 * time.Second, 30 * time.Second
	done := make(chan struct{})
	go func() {
		defer close(done)
		writeOut(path)
		// A write that was waiting for a page's writeback dirties that page again.
		time.Sleep(100 * time.Millisecond)
		writeOut(path)
	}()
	select {
	case <-done:
		return nil
	case <-time.After(patience):
	}
	if status, _ := k.status(); !status.sessionEnded() {
		return nil
	}
	select {
	case <-done:
		return nil
	case <-time.After(patienceWithoutSession):
		return volume.ErrUnavailable.Errorf("its CephFS client has lost its session, and still waits for the OSDs " +
			"to answer its writes: ending it now could crash the kernel")
	}
}

// writeOut uses a reconfiguration that changes nothing. Unlike syncfs it needs no open, which the MDS refuses.
func writeOut(path string) {
	// After a failure the mount must end all the same.
	if context, err := unix.Fspick(unix.AT_FDCWD, path, unix.FSPICK_CLOEXEC); err == nil {
		_, _ = unix.FsconfigReconfigure(context), unix.Close(context)
	}
}
