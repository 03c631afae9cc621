package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// stateDir is the node's memory across restarts of the plugin.
type stateDir struct {
	// current is the folder of this boot. Nothing in it means anything after a reboot, so it needs no fsync.
	current string
	boot    record.Boot
}

func openStateDir(root, bootIDFile string) (*stateDir, error) {
	bootID, err := os.ReadFile(bootIDFile)
	if err != nil {
		return nil, fmt.Errorf("--boot-id-file: %w", err)
	}
	state := &stateDir{boot: record.Boot{ID: volume.Clean(string(bootID))}}
	if err := volume.CheckWord("the boot id in "+bootIDFile, state.boot.ID); err != nil {
		return nil, err
	}
	root, err = filepath.Abs(root)
	if err != nil {
		return nil, err
	}
	state.current = filepath.Join(root, "boot-"+state.boot.ID)
	if err := os.MkdirAll(state.current, 0o700); err != nil {
		return nil, fmt.Errorf("--state-dir: %w", err)
	}
	state.boot.Machine, err = lockMachineFile(filepath.Join(root, "machine"))
	if err != nil {
		return nil, fmt.Errorf("--state-dir %s: %w", root, err)
	}
	earlier, _ := filepath.Glob(filepath.Join(root, "boot-*"))
	for _, dir := range earlier {
		if dir != state.current {
			_ = os.RemoveAll(dir) // a folder that stays is never read
		}
	}
	return state, nil
}

// lockMachineFile locks the file for the life of the process, and returns the token that stands for this machine.
func lockMachineFile(path string) (string, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return "", err
	}
	if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return "", fmt.Errorf("another node plugin is using it: %w", err)
	}
	token, err := os.ReadFile(path)
	if err != nil || volume.IsWord(string(token)) {
		return string(token), err
	}
	token = []byte(volume.NewToken())
	if err := os.WriteFile(path, token, 0o600); err != nil {
		return "", err
	}
	return string(token), unix.Fsync(fd)
}

func (d *stateDir) path(handle string) string {
	return filepath.Join(d.current, volume.Digest(handle)+".json")
}

// load returns nil if the volume is not on this node.
func (d *stateDir) load(handle string) (*attachment, error) { return readAttachment(d.path(handle)) }

func readAttachment(path string) (*attachment, error) {
	encoded, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil //nolint:nilnil // absent is an answer
	}
	if err != nil {
		return nil, fmt.Errorf("the node's state: %w", err)
	}
	loaded := &attachment{}
	if err := json.Unmarshal(encoded, loaded); err != nil {
		return nil, fmt.Errorf("%w, in %s: %w", errDamagedState, path, err)
	}
	return loaded, nil
}

var errDamagedState = errors.New("the node's state is damaged")

func (d *stateDir) save(a *attachment) error {
	encoded, err := json.Marshal(a)
	if err != nil {
		return err
	}
	draft := strings.TrimSuffix(d.path(a.Handle), ".json") + ".draft"
	if err := os.WriteFile(draft, encoded, 0o600); err != nil {
		_ = os.Remove(draft)
		return fmt.Errorf("save the node's state in --state-dir: %w", err)
	}
	return os.Rename(draft, d.path(a.Handle))
}

// saveIfPossible is for a step that takes something away, as a full disk must not keep a volume on this node.
// The older state then shows more than exists, which every step allows for.
func (d *stateDir) saveIfPossible(a *attachment) {
	if err := d.save(a); err != nil {
		slog.Warn("going on without saving the node's state", "volume", a.Handle, "error", err)
	}
}

func (d *stateDir) forget(handle string) error { return ignoreMissing(os.Remove(d.path(handle))) }

// attachments lists the volumes on this node, but for those whose state cannot be read.
func (d *stateDir) attachments() []*attachment {
	all, _ := d.readAttachments()
	return all
}

// readAttachments also returns an error if the list may be incomplete.
func (d *stateDir) readAttachments() (all []*attachment, _ error) {
	entries, err := os.ReadDir(d.current)
	errs := []error{err}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".json" {
			continue
		}
		a, err := readAttachment(filepath.Join(d.current, entry.Name()))
		errs = append(errs, err)
		if a != nil {
			all = append(all, a)
		}
	}
	return all, errors.Join(errs...)
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
