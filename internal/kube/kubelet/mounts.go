// Package kubelet checks that the node plugin's mounts reach the kubelet. A mount that stays in the plugin's
// container looks like a success, and the pod then writes to the node's own disk.
package kubelet

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Advice ends every message about a wrong kubelet folder.
const Advice = "the Helm value node.kubeletDir must be the kubelet's --root-dir, written as the kubelet has it, " +
	"and the plugin's pod must mount it at that path with mountPropagation: Bidirectional"

// Process is a running kubelet.
type Process struct {
	// PID is 0 if the kubelet is outside the plugin's PID namespace.
	PID int
	// Dir is its --root-dir, with which the paths that it sends begin.
	Dir string
}

// Mounts knows what the kubelet sees of the plugin's mounts. Until a kubelet has called, and if it is nil,
// it checks only that folders exist.
type Mounts struct {
	mu      sync.Mutex
	process *Process
	proved  bool
}

// SetProcess names the kubelet, each time that one asks for the plugin.
func (m *Mounts) SetProcess(process Process) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.process, m.proved = &process, false
}

func (m *Mounts) current() *Process {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.process
}

// Prove makes a mount where the kubelet stages volumes, and looks for it as the kubelet.
// A success holds until the kubelet restarts. A failure is tried again with the next call.
func (m *Mounts) Prove(driver string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.proved {
		return nil
	}
	if m.process == nil {
		return errors.New("no kubelet has called yet")
	}
	if err := m.process.probe(driver); err != nil {
		return fmt.Errorf("the plugin's mounts do not reach the kubelet, whose folder is %s (%w): %s",
			m.process.Dir, err, Advice)
	}
	m.proved = true
	slog.Info("the plugin's mounts reach the kubelet")
	return nil
}

func (p Process) probe(driver string) error {
	plugins := filepath.Join(p.Dir, "plugins")
	if _, err := os.Stat(plugins); err != nil {
		return fmt.Errorf("in the plugin's container: %w", err)
	}
	path := filepath.Join(plugins, "kubernetes.io", "csi", driver+".mount-probe")
	// A plugin that was killed may have left its probe.
	if err := errors.Join(filesystem.Unmount(path, true), os.MkdirAll(path, 0o750)); err != nil {
		return err
	}
	if err := unix.Mount("palisade-probe", path, "tmpfs", unix.MS_RDONLY, ""); err != nil {
		return errors.Join(fmt.Errorf("mount a probe at %s: %w", path, err), os.Remove(path))
	}
	ours, err := os.Stat(path)
	if err == nil {
		err = p.sees(path, ours)
	}
	return errors.Join(err, filesystem.Unmount(path, true), os.Remove(path))
}

// CheckParent refuses a path whose parent folder does not exist here. CSI has the caller make that
// folder, so the caller and the plugin see different files. Field is the path's name in the request.
func (m *Mounts) CheckParent(field, path string) error {
	info, err := os.Stat(filepath.Dir(path))
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR), err == nil && !info.IsDir():
		return m.refuse(field, path, errors.New("its parent folder does not exist where the node plugin runs"))
	case err != nil:
		return fmt.Errorf("%s: %w", field, err)
	}
	return nil
}

// CheckSeen refuses a path at which the plugin has just mounted something that the kubelet does not see there.
func (m *Mounts) CheckSeen(field, path string) error {
	process := m.current()
	if process == nil {
		return nil
	}
	ours, err := os.Stat(path)
	if err != nil { // the volume's own trouble, such as an XFS that has shut down
		return fmt.Errorf("%s: %w", field, err)
	}
	if err := process.sees(path, ours); err != nil {
		return m.refuse(field, path, err)
	}
	return nil
}

func (m *Mounts) refuse(field, path string, cause error) error {
	advice := Advice
	if process := m.current(); process != nil {
		advice = "the kubelet's folder is " + process.Dir + ", and " + advice
	}
	return volume.ErrRefused.Errorf("%s %s cannot be used, as a pod would get the node's own disk (%w): %s",
		field, path, cause, advice)
}
