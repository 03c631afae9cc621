package filesystem

import (
	"errors"
	"fmt"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Discarding a small gap frees little, and in a clone it copies the whole object from the parent.
const smallestTrimmed = volume.MiB

// Trim discards the free space in a range of the device's filesystem, which is mounted at path, and returns how much
// that was. It returns io.EOF for a range past the filesystem's end.
func Trim(device blockdev.Device, path string, start, length int64) (int64, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open %s: %w", path, err)
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return 0, fmt.Errorf("stat %s: %w", path, err)
	}
	// With nothing mounted there, this would trim the node's own disk.
	if blockdev.WithNumber(int(unix.Major(stat.Dev)), int(unix.Minor(stat.Dev))) != device {
		return 0, fmt.Errorf("%s is not mounted at %s", device.Path(), path)
	}
	const trim = 0xc0185879 // FITRIM
	request := struct{ start, length, smallest int64 }{start, length, smallestTrimmed}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), trim, uintptr(unsafe.Pointer(&request)))
	switch {
	case errno == 0:
		return request.length, nil
	case errors.Is(errno, unix.EINVAL) && start > 0:
		return 0, io.EOF
	}
	return 0, fmt.Errorf("trim %s: %w", path, errno)
}
