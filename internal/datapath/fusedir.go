package datapath

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// fuseDir is the folder of one fuse mapping. It is all that a mapper process
// shares with later node plugins, so its layout must hold across upgrades.
type fuseDir string

func (d fuseDir) file(name string) string { return filepath.Join(string(d), name) }

// mountPoint holds the image, as a file that has the mapping's name.
func (d fuseDir) mountPoint() string { return d.file("mnt") }
func (d fuseDir) name() string       { return filepath.Base(string(d)) }
func (d fuseDir) image() string      { return filepath.Join(d.mountPoint(), d.name()) }

const (
	// The mapper holds a lock on lockFile for as long as it lives.
	lockFile = "lock"
	logFile  = "log"
	// The mapper leaves cleanMark after a flush and close, and fencedMark once Ceph has cut it off.
	cleanMark  = "clean"
	fencedMark = "fenced"
)

func (d fuseDir) mark(name string) error { return os.WriteFile(d.file(name), nil, 0o600) }

func (d fuseDir) marked(name string) bool {
	_, err := os.Stat(d.file(name))
	return err == nil
}

func wholeFile() *unix.Flock_t { return &unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart} }

// lock takes the lock for the life of this process.
func (d fuseDir) lock() error {
	fd, err := unix.Open(d.file(lockFile), unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	return unix.FcntlFlock(uintptr(fd), unix.F_SETLK, wholeFile())
}

// owner reports whether the mapper lives, and its pid, which is 0 if it is in another PID namespace.
func (d fuseDir) owner() (alive bool, pid int, err error) {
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

// The plugin and a new mapper talk in JSON over the mapper's standard input and output:
// a Request; a report with the address; true, once that is registered; a report that it serves.
type report struct {
	Address entity.Address `json:"address,omitempty"`
	Kind    volume.Kind    `json:"kind,omitempty"`
	Error   string         `json:"error,omitempty"`
}
