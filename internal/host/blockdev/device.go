// Package blockdev works with the kernel's block devices, loop devices among them.
package blockdev

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Device is a block device's kernel name, such as loop3 or rbd0.
type Device string

// Path returns the device's node.
func (d Device) Path() string { return "/dev/" + string(d) }

func (d Device) attribute(name string) (string, error) {
	return ReadAttribute(filepath.Join("/sys/block", string(d), name))
}

// ReadAttribute reads a file in sysfs.
func ReadAttribute(path string) (string, error) {
	text, err := os.ReadFile(path)
	return strings.TrimSpace(string(text)), err
}

// Size returns the size in bytes. It does no I/O, so it cannot hang.
func (d Device) Size() (int64, error) {
	text, err := d.attribute("size")
	if err != nil {
		return 0, err
	}
	sectors, err := strconv.ParseInt(text, 10, 64)
	return sectors * 512, err
}

// SectorSize returns the device's smallest unit of I/O.
func (d Device) SectorSize() (int, error) {
	text, err := d.attribute("queue/logical_block_size")
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(text)
}

// Number returns the device's major and minor number, as in 252:0.
func (d Device) Number() (string, error) { return d.attribute("dev") }

// EnsureNode makes the device's node where /dev is a copy that the kernel does not keep up, as in kind.
func (d Device) EnsureNode() error {
	text, err := d.Number()
	if err != nil {
		return err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(text, "%d:%d", &major, &minor); err != nil {
		return fmt.Errorf("the number of %s: %w", d, err)
	}
	number := unix.Mkdev(major, minor)
	var stat unix.Stat_t
	err = unix.Stat(d.Path(), &stat)
	if errors.Is(err, fs.ErrNotExist) {
		err = unix.Mknod(d.Path(), unix.S_IFBLK|0o660, int(number))
		if err == nil || errors.Is(err, fs.ErrExist) {
			return nil
		}
	}
	if err == nil && (stat.Mode&unix.S_IFMT != unix.S_IFBLK || stat.Rdev != number) {
		err = fmt.Errorf("it is not block device %s", text)
	}
	if err != nil {
		return fmt.Errorf("device node %s: %w", d.Path(), err)
	}
	return nil
}

// IsAt reports whether path is a node of this device.
func (d Device) IsAt(path string) bool {
	var stat unix.Stat_t
	number, err := d.Number()
	return err == nil && unix.Stat(path, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFBLK &&
		number == fmt.Sprintf("%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
}

// Hold runs use while the device is open, so that its name cannot pass to another mapping.
func (d Device) Hold(use func() error) error {
	return open(d.Path(), unix.O_RDONLY, func(int) error { return use() })
}

// WithNumber returns the device that has a major and minor number, or "".
func WithNumber(major, minor int) Device {
	path, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", major, minor))
	if err != nil {
		return ""
	}
	return Device(filepath.Base(path))
}

// Activity counts the requests of one direction.
type Activity struct{ Waiting, Ended uint64 }

// Activity returns the counts of the device's reads and writes. It does no I/O, so it cannot hang.
func (d Device) Activity() (reads, writes Activity, _ error) {
	waiting, waitingErr := d.attribute("inflight")
	ended, endedErr := d.attribute("stat")
	if err := errors.Join(waitingErr, endedErr); err != nil {
		return reads, writes, err
	}
	return parseActivity(waiting, ended)
}

func parseActivity(waiting, ended string) (reads, writes Activity, _ error) {
	if _, err := fmt.Sscan(waiting, &reads.Waiting, &writes.Waiting); err != nil {
		return reads, writes, err
	}
	const endedReads, endedWrites, endedDiscards, endedFlushes = 0, 4, 11, 15
	for i, field := range strings.Fields(ended) {
		switch count, _ := strconv.ParseUint(field, 10, 64); i {
		case endedReads:
			reads.Ended = count
		case endedWrites, endedDiscards, endedFlushes:
			writes.Ended += count
		}
	}
	return reads, writes, nil
}

// open avoids os.File, whose poller would ask a FUSE server that may be stuck.
func open(path string, flags int, use func(fd int) error) error {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	return use(fd)
}

// Flush returns once all that was written to the device is stored.
func (d Device) Flush() error { return open(d.Path(), unix.O_RDONLY, unix.Fsync) }

// ReadStart returns the first bytes of a device or file, past the page cache. Length is a multiple of 4096.
func ReadStart(path string, length int) ([]byte, error) {
	aligned, err := unix.Mmap(-1, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Munmap(aligned) }()
	var start []byte
	err = open(path, unix.O_RDONLY|unix.O_DIRECT, func(fd int) error {
		n, err := unix.Pread(fd, aligned, 0)
		if err == nil && n != length {
			err = fmt.Errorf("got %d of %d bytes", n, length)
		}
		if err != nil {
			return fmt.Errorf("read %s: %w", path, err)
		}
		start = append(start, aligned...)
		return nil
	})
	return start, err
}
