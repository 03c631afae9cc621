package kubelet

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

var errHidden = errors.New("the node plugin cannot look at the kubelet's mounts")

// sees returns why the kubelet does not find at path the file that the plugin finds there, or nil.
func (p Process) sees(path string, ours os.FileInfo) error {
	theirs, err := p.stat(path)
	switch {
	case errors.Is(err, errHidden):
		return checkShared(path, err)
	case err != nil:
		return fmt.Errorf("as the kubelet, process %d, sees it: %w", p.PID, err)
	case !os.SameFile(ours, theirs):
		return fmt.Errorf("the kubelet, process %d, does not see the mount at %s", p.PID, path)
	}
	return nil
}

// stat looks a path up as the kubelet would: in its mount namespace, and following symlinks within its root.
func (p Process) stat(path string) (os.FileInfo, error) {
	if p.PID == 0 {
		return nil, fmt.Errorf("%w: its pod lacks hostPID", errHidden)
	}
	root, err := os.OpenFile(fmt.Sprintf("/proc/%d/root", p.PID), unix.O_PATH, 0)
	if err != nil { // a security policy, or a kubelet that has stopped: Prove runs again for the next one
		return nil, fmt.Errorf("%w: %w", errHidden, err)
	}
	defer root.Close()
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	fd, err := unix.Openat2(int(root.Fd()), path, how)
	for errors.Is(err, unix.EAGAIN) { // any mount or rename on the node can disturb a lookup that passes ".."
		fd, err = unix.Openat2(int(root.Fd()), path, how)
	}
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, os.ErrPermission) { // Linux before 5.6, or a security policy
		return nil, fmt.Errorf("%w: openat2: %w", errHidden, err)
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	file := os.NewFile(uintptr(fd), path)
	defer file.Close()
	return file.Stat()
}

var warnOfHidden sync.Once

// checkShared is all that can be checked from the plugin's side: that the mount is passed on to other namespaces.
func checkShared(path string, because error) error {
	warnOfHidden.Do(func() { slog.Warn("checking only that mounts are shared", "because", because) })
	mounts, err := filesystem.ReadMounts()
	if err == nil && !mounts.SharesUnder(path) {
		return fmt.Errorf("the mount at %s is in a folder that is not shared with the node", path)
	}
	return err
}
