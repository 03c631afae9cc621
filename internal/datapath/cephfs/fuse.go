package cephfs

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/daemon"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

const (
	adminSocket = "asok"
	// flushPatience is how long one call waits for ceph-fuse to write out its data. It is never killed for being slow.
	flushPatience = time.Minute
)

// Fuse is a mount with ceph-fuse, which runs under a mapper and so outlives the node plugin.
type Fuse struct {
	At  MountPoint
	Dir daemon.Dir
	// HostCgroups, where set, is the host's /sys/fs/cgroup, through which the mapper leaves the plugin's cgroup.
	HostCgroups string
}

// ProbeFuse returns why ceph-fuse cannot be used from here, or nil.
func ProbeFuse() error {
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("ceph-fuse needs FUSE: %w", err)
	}
	return cmp.Or(device.Close(), exec.Need("ceph-fuse"), exec.Need("mount"))
}

// Mount implements Client.
func (f Fuse) Mount(request Request) (entity.Address, error) {
	process, err := daemon.Start(Command, f.Dir, f.HostCgroups)
	if err != nil {
		return "", err
	}
	defer process.Close()
	// It mounts only once it has its folder's lock, by which a later plugin can end it.
	if _, err := daemon.Exchange(process, true); err != nil {
		return "", err
	}
	return daemon.Exchange(process, order{Request: request, MountPoint: f.At.Path})
}

// Check reports a ceph-fuse that has died, or that knows of its fence. It also sees to it that a dead one's mount fails.
func (f Fuse) Check() error {
	if err := f.Dir.Check(); err != nil {
		f.failRequests()
		return err
	}
	if status, _ := askStatus(f.Dir); status.Blocklisted { // one that is too busy to answer is not broken
		return datapath.ErrFenced
	}
	return nil
}

// failRequests ends the FUSE connection of a dead ceph-fuse, and leaves its mount. The kernel does that by itself only
// when the last process has closed /dev/fuse. With libfuse 2, the mount(8) that ceph-fuse runs inherits it, and then
// waits in the mount for ever, as do the pods.
func (f Fuse) failRequests() {
	// While it is open, the mount is busy, and cannot be mistaken for a later one at the same path.
	fd, err := unix.Open(f.At.Path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer func() { _ = unix.Close(fd) }()
	var root unix.Statx_t
	err = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &root)
	opened := filesystem.Mounted{Type: fuseType, Major: int(root.Dev_major), Minor: int(root.Dev_minor)}
	// A later mount may have the same device number, but only once this mapper's folder has gone.
	if _, gone := os.Stat(string(f.Dir)); err == nil && opened == f.At.Mounted && gone == nil && !f.Exists() {
		_ = unix.Unmount(fmt.Sprintf("/proc/self/fd/%d", fd), unix.MNT_FORCE) // it ends with EBUSY
	}
}

// Exists implements Client.
func (f Fuse) Exists() bool { return !f.Dir.AwaitExit(0) }

// Unmount implements Client. Ceph-fuse flushes, closes its session and exits once its last mount has gone.
func (f Fuse) Unmount(force bool) (bool, error) {
	neverRegistered := f.At.Mounted == filesystem.Mounted{}
	if neverRegistered {
		f.dismiss()
	}
	if force || neverRegistered {
		// First, so that whatever waits in the mount gets its error.
		if err := f.Dir.Kill(); err != nil {
			return false, err
		}
		if err := f.At.abort(); err != nil {
			return false, err
		}
		return f.Dir.Remove()
	}
	before := f.At.paths()
	mounted, err := f.At.isMounted()
	if mounted {
		err = filesystem.Unmount(f.At.Path, false)
	}
	if err == nil {
		err = f.At.awaitEnd(before, f.Dir.AwaitExit, flushPatience)
	}
	if err != nil {
		return false, err
	}
	return f.Dir.Remove()
}

// dismiss gives a client that may still be mounting the time to close its session. Nobody would fence it, and the
// session of one that was killed holds up the manager for a minute.
func (f Fuse) dismiss() {
	const poll = 20 * time.Millisecond
	for began := time.Now(); !f.Dir.AwaitExit(poll) && time.Since(began) < mountTimeout; {
		_ = f.At.detach(0) // the caller tries again, and reports the error
	}
}

type fuseStatus struct {
	Address     string `json:"addr_str"`
	Blocklisted bool
}

// askStatus uses the admin socket, whose protocol is a command that ends in NUL, and an answer after its length.
func askStatus(dir daemon.Dir) (status fuseStatus, _ error) {
	const timeout = time.Second
	// The folder's own path may be too long for a socket's address.
	folder, err := os.Open(string(dir))
	if err != nil {
		return status, err
	}
	defer func() { _ = folder.Close() }()
	conn, err := net.DialTimeout("unix", fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), adminSocket), timeout)
	if err != nil {
		return status, err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return status, err
	}
	if _, err := io.WriteString(conn, `{"prefix":"status","format":"json"}`+"\x00"); err != nil {
		return status, err
	}
	var length uint32
	if err := binary.Read(conn, binary.BigEndian, &length); err != nil {
		return status, err
	}
	err = json.NewDecoder(io.LimitReader(conn, int64(length))).Decode(&status)
	return status, err
}
