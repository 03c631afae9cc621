package bundled

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// The files in a node's folder. docs/bundled-ceph.md describes them.
const (
	fsidFile    = "fsid"
	keyringFile = "keyring"
	monitorDir  = "mon"
	// addressFile is written once the monitor's store is complete.
	addressFile = "address"
	// monitorFile has the monitor's id. Without it, that is releasedMonitor.
	monitorFile     = "monitor"
	releasedMonitor = "a"
	osdsDir         = "osds"
	// releasedOSDDir is the one OSD that release 0.1.0 made. Its keys are of Ceph 18 until there is a releaseFile.
	releasedOSDDir = "osd"
	releaseFile    = "release"
	knownFile      = "known.json"
)

// folder is lab.directory, with all that a storage node keeps but the disks.
type folder string

func (f folder) path(names ...string) string {
	return filepath.Join(string(f), filepath.Join(names...))
}

// read returns "" for a file that does not exist. Any other failure must not look like that.
func (f folder) read(names ...string) (string, error) {
	text, err := os.ReadFile(f.path(names...))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return strings.TrimSpace(string(text)), err
}

// write replaces a file in one step that outlasts a power cut.
func (f folder) write(name, text string) error {
	draft := f.path(name + ".new")
	file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(strings.TrimSpace(text) + "\n")
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return f.rename(name+".new", name)
}

func (f folder) rename(from, to string) error {
	if err := os.Rename(f.path(from), f.path(to)); err != nil {
		return err
	}
	return syncPath(filepath.Dir(f.path(to)))
}

func (f folder) remove(name string) error {
	if err := os.RemoveAll(f.path(name)); err != nil {
		return err
	}
	return syncPath(filepath.Dir(f.path(name)))
}

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// lock keeps a second agent out until the file is closed, as when one pod follows another.
func (f folder) lock() (*os.File, error) {
	dir, err := os.Open(string(f))
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("another pod uses lab.directory on this node: %w", err), dir.Close())
	}
	return dir, nil
}
