// Package fuse is the data path through librbd: a mapper process serves the image as a FUSE file, under a loop device.
package fuse

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/daemon"
	"github.com/palisade-csi/palisade/internal/datapath/luks"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Command is the subcommand of this program that runs Serve.
	Command      = "mapper"
	closeTimeout = 15 * time.Second
	sectorSize   = 512
)

// Mapper runs one process for each mapping, which outlives the node plugin.
type Mapper struct {
	// Dir holds a folder for each mapping.
	Dir string
	// HostCgroups, where set, is the host's /sys/fs/cgroup, through which mappers leave the plugin's cgroup.
	HostCgroups string
}

func (m Mapper) dir(name string) mappingDir { return dirAt(filepath.Join(m.Dir, name)) }

// Probe returns why the fuse path cannot be used from here, or nil.
func (Mapper) Probe() error {
	for _, path := range []string{"/dev/fuse", "/dev/loop-control"} {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return fmt.Errorf("the fuse data path needs FUSE and loop devices: %w", err)
		}
		_ = file.Close()
	}
	return nil
}

// Map starts a mapper, which opens the image only once its address is registered.
func (m Mapper) Map(name string, request datapath.Request, register datapath.Register) (blockdev.Device, error) {
	dir := m.dir(name)
	if err := os.MkdirAll(dir.mountPoint(), 0o700); err != nil {
		return "", fmt.Errorf("start a mapper: %w", err)
	}
	process, err := daemon.Start(Command, dir.Dir, m.HostCgroups)
	if err != nil {
		return "", err
	}
	defer process.Close()
	address, err := daemon.Exchange(process, request)
	if err != nil {
		return "", err
	}
	failpoint.Reach("stage.client")
	if err := register(address); err != nil {
		return "", err
	}
	if _, err := daemon.Exchange(process, true); err != nil {
		return "", err
	}
	failpoint.Reach("stage.served")
	if request.Encrypted {
		return "", nil // a device would keep the ciphertext in its cache
	}
	return blockdev.AttachLoop(dir.image(), sectorSize, request.ReadOnly)
}

// Ciphertext returns the mapper's file.
func (m Mapper) Ciphertext(name string) string { return m.dir(name).image() }

// Decrypt has the mapper load librbd's encryption, and puts the loop device over its file.
func (m Mapper) Decrypt(name string, how datapath.Decryption) (blockdev.Device, error) {
	dir := m.dir(name)
	switch err := m.setAttribute(name, decryptAttribute, []byte(how.Key)); {
	case errors.Is(err, syscall.EPERM):
		return "", luks.ErrWrongKey
	case err != nil:
		return "", volume.ErrUnavailable.Errorf("librbd could not open its encryption (%w): %s", err, dir.Log())
	}
	// The file has lost the header's size, and an older kernel would use the size that it has cached.
	if _, err := os.Stat(dir.image()); err != nil {
		return "", err
	}
	return blockdev.AttachLoop(dir.image(), how.SectorSize, how.ReadOnly)
}

// Check reports a mapper that has died or been fenced.
func (m Mapper) Check(name string, device blockdev.Device) error {
	err := m.dir(name).Check()
	if err == nil && !device.Backs(name) {
		return fmt.Errorf("%s %w", device.Path(), datapath.ErrDetached)
	}
	return err
}

// Refresh has the loop device take on the image's size.
func (m Mapper) Refresh(name string) error { return blockdev.GrowLoop(m.dir(name).image()) }

// Unmap detaches the loop device and unmounts the file, which makes the mapper flush, close and exit.
func (m Mapper) Unmap(name string, force bool) (bool, error) {
	dir := m.dir(name)
	if force {
		// First, so that whatever waits for the device gets its error.
		if err := dir.Kill(); err != nil {
			return false, err
		}
		if err := blockdev.DetachLoop(name, 0); err != nil && !errors.Is(err, blockdev.ErrInUse) {
			return false, err
		}
	} else if err := blockdev.DetachLoop(name, blockdev.ClosePatience); err != nil {
		return false, err
	}
	if err := dir.removeMount(); err != nil {
		return false, err
	}
	if !dir.AwaitExit(closeTimeout) {
		if err := dir.Kill(); err != nil {
			return false, err
		}
	}
	if log := dir.Log(); log != "" {
		slog.Warn("a mapper reported trouble", "mapping", name, "log", log)
	}
	return dir.Remove()
}

// Running returns the mappings in Dir whose mapper lives, also in another PID namespace.
func (m Mapper) Running() (names []string, _ error) {
	entries, err := os.ReadDir(m.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		alive, _, err := m.dir(entry.Name()).Owner()
		if err != nil {
			return nil, err
		}
		if alive {
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

// FindDir returns the Dir of the Mapper that made the mapping of that name, or "" if its file is not mounted.
func FindDir(name string, mounts filesystem.Mounts) (found string) {
	for _, mount := range mounts {
		if dir := dirAt(filepath.Dir(mount.Mountpoint)); mount.FSType == fuseType && dir.Name() == name {
			found = filepath.Dir(string(dir.Dir))
		}
	}
	return found
}
