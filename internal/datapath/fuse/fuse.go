// Package fuse is the data path through librbd: a mapper process serves the image as a FUSE file, under a loop device.
package fuse

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

const (
	// Command is the subcommand of this program that runs Serve.
	Command = "mapper"
	// ProcessName is what a mapper calls itself. Later plugins find it by that, so it must hold across upgrades.
	ProcessName = "palisade-mapper"

	startTimeout = time.Minute
	closeTimeout = 15 * time.Second
)

// Mapper runs one process for each mapping, which outlives the node plugin.
type Mapper struct {
	// Dir holds a folder for each mapping.
	Dir string
	// HostCgroups, where set, is the host's /sys/fs/cgroup, through which mappers leave the plugin's cgroup.
	HostCgroups string
}

func (m Mapper) dir(name string) mappingDir { return mappingDir(filepath.Join(m.Dir, name)) }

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
	process, err := start(dir)
	if err != nil {
		return "", fmt.Errorf("start a mapper: %w", err)
	}
	defer process.closePipes()
	if m.HostCgroups != "" {
		if err := leavePod(m.HostCgroups, process.pid); err != nil {
			return "", err
		}
	}
	address, err := exchange(process, request)
	if err != nil {
		return "", err
	}
	failpoint.Reach("stage.client")
	if err := register(address); err != nil {
		return "", err
	}
	if _, err := exchange(process, true); err != nil {
		return "", err
	}
	failpoint.Reach("stage.served")
	return blockdev.AttachLoop(dir.image(), request.ReadOnly)
}

// Check reports a mapper that has died or been fenced.
func (m Mapper) Check(name string, device blockdev.Device) error {
	dir := m.dir(name)
	switch alive, _, err := dir.owner(); {
	case dir.marked(fencedMark):
		return datapath.ErrFenced
	case err == nil && !alive:
		return errors.New("its mapper process has died")
	case !device.Backs(name):
		return fmt.Errorf("%s %w", device.Path(), datapath.ErrDetached)
	}
	return nil
}

// CutOff kills the mapper of a mapping that was fenced. Its loop device stays, and fails every request.
func (m Mapper) CutOff(name string) error {
	dir := m.dir(name)
	_ = dir.mark(fencedMark) // without the mark, Check reports a dead mapper instead
	return dir.kill()
}

// Refresh has the loop device take on the image's size.
func (m Mapper) Refresh(name string) error { return blockdev.GrowLoop(m.dir(name).image()) }

// Unmap detaches the loop device and unmounts the file, which makes the mapper flush, close and exit.
func (m Mapper) Unmap(name string, force bool) (bool, error) {
	dir := m.dir(name)
	if force {
		// First, so that whatever waits for the device gets its error.
		if err := dir.kill(); err != nil {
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
	if !dir.awaitExit(closeTimeout) {
		if err := dir.kill(); err != nil {
			return false, err
		}
	}
	if log := dir.log(); log != "" {
		slog.Warn("a mapper reported trouble", "mapping", name, "log", log)
	}
	return dir.marked(cleanMark), os.RemoveAll(string(dir))
}

// Running returns the mappings in Dir whose mapper lives, also in another PID namespace.
func (m Mapper) Running() (names []string, _ error) {
	entries, err := os.ReadDir(m.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		alive, _, err := m.dir(entry.Name()).owner()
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
		if dir := mappingDir(filepath.Dir(mount.Mountpoint)); mount.FSType == fuseType && dir.name() == name {
			found = filepath.Dir(string(dir))
		}
	}
	return found
}
