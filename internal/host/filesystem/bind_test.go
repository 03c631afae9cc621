package filesystem

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// The folder "kubelet" is a peer of "plugin", as the host's mount is of the container's.
func TestABindsOwnFlagsReachThePeersAsRoot(t *testing.T) {
	dir := t.TempDir()
	at := func(path string) string { return filepath.Join(dir, path) }
	if err := unix.Mount("test", dir, "tmpfs", 0, ""); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }()
	err := errors.Join(
		unix.Mount("", dir, "", unix.MS_SHARED, ""),
		os.MkdirAll(at("plugin/target"), 0o700), os.Mkdir(at("source"), 0o700), os.Mkdir(at("kubelet"), 0o700),
		unix.Mount(at("plugin"), at("kubelet"), "", unix.MS_BIND, ""),
		BindWithOwnFlags(at("source"), at("plugin/target"), []string{"strictatime", "noexec", "noatime", "sync"}, true))
	var seen unix.Statfs_t
	if err := errors.Join(err, unix.Statfs(at("kubelet/target"), &seen)); err != nil {
		t.Fatal(err)
	}
	if want := int64(unix.ST_RDONLY | unix.ST_NOEXEC | unix.ST_NOATIME); seen.Flags&want != want {
		t.Errorf("the peer's mount has the flags %#x, which lack some of %#x", seen.Flags, want)
	}
}
