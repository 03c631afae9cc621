package fuse

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// mappingDir is the folder of one fuse mapping. It is all that a mapper process
// shares with later node plugins, so its layout must hold across upgrades.
type mappingDir string

func (d mappingDir) file(name string) string { return filepath.Join(string(d), name) }

// mountPoint holds the image, as a file that has the mapping's name.
func (d mappingDir) mountPoint() string { return d.file("mnt") }
func (d mappingDir) name() string       { return filepath.Base(string(d)) }
func (d mappingDir) image() string      { return filepath.Join(d.mountPoint(), d.name()) }

const (
	// The mapper holds a lock on lockFile for as long as it lives.
	lockFile = "lock"
	logFile  = "log"
	// The mapper leaves cleanMark after a flush and close, and fencedMark once Ceph has cut it off.
	cleanMark  = "clean"
	fencedMark = "fenced"
)

func (d mappingDir) mark(name string) error { return os.WriteFile(d.file(name), nil, 0o600) }

func (d mappingDir) marked(name string) bool {
	_, err := os.Stat(d.file(name))
	return err == nil
}

func wholeFile() *unix.Flock_t { return &unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart} }

// lock takes the lock for the life of this process.
func (d mappingDir) lock() error {
	fd, err := unix.Open(d.file(lockFile), unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	return unix.FcntlFlock(uintptr(fd), unix.F_SETLK, wholeFile())
}

// owner reports whether the mapper lives, and its pid, which is 0 if it is in another PID namespace.
func (d mappingDir) owner() (alive bool, pid int, err error) {
	file, err := os.Open(d.file(lockFile))
	if errors.Is(err, fs.ErrNotExist) {
		return false, 0, nil
	}
	if err != nil {
		return false, 0, err
	}
	defer func() { _ = file.Close() }()
	lock := wholeFile()
	err = unix.FcntlFlock(file.Fd(), unix.F_GETLK, lock)
	return lock.Type != unix.F_UNLCK, int(lock.Pid), err
}

func (d mappingDir) log() string {
	text, _ := os.ReadFile(d.file(logFile))
	return fmt.Sprintf("%.8000s", text)
}

// removeMount also removes the mount point. That ends the mount's copies in
// other namespaces, and keeps a mapper that is still starting from mounting.
func (d mappingDir) removeMount() (err error) {
	for range 3 {
		if err := filesystem.Unmount(d.mountPoint(), true); err != nil {
			return err
		}
		err = syscall.Rmdir(d.mountPoint())
		if err == nil || errors.Is(err, syscall.ENOENT) {
			return nil
		}
	}
	return fmt.Errorf("remove %s: %w", d.mountPoint(), err)
}

func (d mappingDir) awaitExit(timeout time.Duration) bool {
	for deadline := time.Now().Add(timeout); ; time.Sleep(2 * time.Millisecond) {
		if alive, _, err := d.owner(); err == nil && !alive {
			return true
		}
		if time.Now().After(deadline) {
			return false
		}
	}
}

func (d mappingDir) kill() error {
	alive, pid, err := d.owner()
	switch {
	case err != nil || !alive:
		return err
	case pid <= 0:
		return volume.ErrRefused.Errorf(
			"mapper %s is in another PID namespace and cannot be stopped: the node plugin needs hostPID", d.name())
	}
	if err := syscall.Kill(pid, syscall.SIGKILL); err != nil && !errors.Is(err, syscall.ESRCH) {
		return fmt.Errorf("kill mapper %d: %w", pid, err)
	}
	if !d.awaitExit(closeTimeout) {
		return volume.ErrUnavailable.Errorf("mapper %d was killed and has not ended", pid)
	}
	return nil
}
