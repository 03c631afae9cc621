package fuse

import (
	"errors"
	"fmt"
	"path/filepath"
	"syscall"

	"github.com/palisade-csi/palisade/internal/datapath/daemon"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

// mappingDir is the folder of one fuse mapping.
type mappingDir struct{ daemon.Dir }

func dirAt(path string) mappingDir { return mappingDir{daemon.Dir(path)} }

// mountPoint holds the image, as a file that has the mapping's name.
func (d mappingDir) mountPoint() string { return d.File("mnt") }
func (d mappingDir) image() string      { return filepath.Join(d.mountPoint(), d.Name()) }

// removeMount also removes the mount point. That ends the mount's copies in
// other namespaces, and keeps a mapper that is still starting from mounting.
func (d mappingDir) removeMount() (err error) {
	for range 3 {
		if err := filesystem.Unmount(d.mountPoint(), true); err != nil {
			return err
		}
		err = syscall.Rmdir(d.mountPoint())
		if err == nil || errors.Is(err, syscall.ENOENT) {
			return nil
		}
	}
	return fmt.Errorf("remove %s: %w", d.mountPoint(), err)
}
