// Package daemon runs mappers: the processes, one for each mapping, that outlive the node plugin.
// One serves an image, and another runs ceph-fuse.
package daemon

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Dir is the folder of one mapper. It is all that the process shares with later node plugins,
// so its layout must hold across upgrades.
type Dir string

// File returns the path of a file in the folder.
func (d Dir) File(name string) string { return filepath.Join(string(d), name) }

// Name returns the mapping's name.
func (d Dir) Name() string { return filepath.Base(string(d)) }

const (
	// The mapper holds a lock on lockFile for as long as it lives.
	lockFile = "lock"
	logFile  = "log"
	// CleanMark is left after a flush and close.
	CleanMark = "clean"
	// FencedMark is left once Ceph has cut the mapper off.
	FencedMark = "fenced"

	killTimeout = 15 * time.Second
)

// contents keeps a mark from landing in a folder that is being removed, which would fail the removal.
// CutOff can come at any time, as it does not wait for the volume's turn.
var contents sync.Mutex

// Mark leaves a mark.
func (d Dir) Mark(name string) error {
	contents.Lock()
	defer contents.Unlock()
	return os.WriteFile(d.File(name), nil, 0o600)
}

// Marked reports whether the folder has a mark.
func (d Dir) Marked(name string) bool {
	_, err := os.Stat(d.File(name))
	return err == nil
}

func wholeFile() *unix.Flock_t { return &unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart} }

// Lock takes the lock for the life of this process.
func (d Dir) Lock() error {
	fd, err := unix.Open(d.File(lockFile), unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	return unix.FcntlFlock(uintptr(fd), unix.F_SETLK, wholeFile())
}

// Owner reports whether the mapper lives, and its pid, which is 0 if it is in another PID namespace.
func (d Dir) Owner() (alive bool, pid int, err error) {
	file, err := os.Open(d.File(lockFile))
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

// Log returns the start of what the mapper has printed.
func (d Dir) Log() string {
	text, _ := os.ReadFile(d.File(logFile))
	return fmt.Sprintf("%.8000s", text)
}

// AwaitExit reports whether the mapper has ended within the timeout.
func (d Dir) AwaitExit(timeout time.Duration) bool {
	for deadline := time.Now().Add(timeout); ; time.Sleep(2 * time.Millisecond) {
		if alive, _, err := d.Owner(); err == nil && !alive {
			return true
		}
		if time.Now().After(deadline) {
			return false
		}
	}
}

// Kill ends the mapper, if it lives.
func (d Dir) Kill() error {
	alive, pid, err := d.Owner()
	switch {
	case err != nil || !alive:
		return err
	case pid <= 0:
		return volume.ErrRefused.Errorf(
			"mapper %s is in another PID namespace and cannot be stopped: the node plugin needs hostPID", d.Name())
	}
	if err := syscall.Kill(pid, syscall.SIGKILL); err != nil && !errors.Is(err, syscall.ESRCH) {
		return fmt.Errorf("kill mapper %d: %w", pid, err)
	}
	if !d.AwaitExit(killTimeout) {
		return volume.ErrUnavailable.Errorf("mapper %d was killed and has not ended", pid)
	}
	return nil
}

// CutOff kills the mapper of a mapping that was fenced. Its device or mount stays, and fails every request.
func (d Dir) CutOff() error {
	_ = d.Mark(FencedMark) // without the mark, Check reports a dead mapper instead
	return d.Kill()
}

// Check reports a mapper that has died or been fenced.
func (d Dir) Check() error {
	switch alive, _, err := d.Owner(); {
	case d.Marked(FencedMark):
		return datapath.ErrFenced
	case err == nil && !alive:
		return errors.New("its mapper process has died")
	}
	return nil
}

// Remove removes the folder of a mapper that has ended, and reports whether that flushed and closed first.
func (d Dir) Remove() (clean bool, _ error) {
	contents.Lock()
	defer contents.Unlock()
	return d.Marked(CleanMark), os.RemoveAll(string(d))
}
