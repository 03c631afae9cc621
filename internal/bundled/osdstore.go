package bundled

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

// blockFile is an OSD's sparse file, or the link to its disk.
const blockFile = "block"

// osdStore is an OSD in this node's folder.
type osdStore struct {
	cephdeploy.OSD
	// name is its path within the folder.
	name string
	// device is empty for an OSD in a file.
	device string
	// formatted is set once Ceph has finished the store. Until then it has no ID.
	formatted bool
	// present is false if its disk is gone.
	present bool
	// wanted is set if the values still ask for its disk or file.
	wanted bool
}

func (s osdStore) daemon() string { return "osd " + s.UUID }

// osdStores lists the node's OSDs, and follows a disk whose name has changed.
func (f folder) osdStores(node NodeSpec) (stores []osdStore, _ error) {
	entries, err := os.ReadDir(f.path(osdsDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	names := []string{releasedOSDDir}
	for _, entry := range entries {
		if len(entry.Name()) == uuidLength {
			names = append(names, filepath.Join(osdsDir, entry.Name()))
		}
	}
	for _, name := range names {
		store, err := f.readOSD(name)
		if err == nil && name == releasedOSDDir && !store.formatted {
			continue
		}
		if err == nil {
			err = f.matchDisk(&store, node)
		}
		if err != nil {
			return nil, err
		}
		stores = append(stores, store)
	}
	return stores, nil
}

func (f folder) readOSD(name string) (osdStore, error) {
	store := osdStore{name: name, OSD: cephdeploy.OSD{UUID: filepath.Base(name), Dir: f.path(name)}}
	store.device, _ = os.Readlink(f.path(name, blockFile)) // a file is no link
	// Ceph writes this one last.
	ready, err := f.read(name, "ready")
	if store.formatted = ready != ""; !store.formatted {
		return store, err
	}
	uuid, uuidErr := f.read(name, "fsid")
	id, idErr := f.read(name, "whoami")
	store.UUID = uuid
	store.ID, err = strconv.Atoi(id)
	return store, cmp.Or(uuidErr, idErr, err)
}

// matchDisk goes by the label, as the kernel may name the disks in another order at each boot.
func (f folder) matchDisk(store *osdStore, node NodeSpec) error {
	if store.device == "" {
		store.present, store.wanted = true, len(node.Devices) == 0
		return nil
	}
	listed, found := find(node.Devices, func(device string) bool { return osdOnDisk(device) == store.UUID })
	store.present = found || osdOnDisk(store.device) == store.UUID
	store.wanted = found || !store.formatted && slices.Contains(node.Devices, store.device)
	if !found || listed == store.device {
		return nil
	}
	store.device = listed
	return f.link(store.name, listed)
}

func (f folder) link(osd, device string) error {
	draft := filepath.Join(osd, blockFile+".new")
	if err := errors.Join(os.RemoveAll(f.path(draft)), os.Symlink(device, f.path(draft))); err != nil {
		return err
	}
	return f.rename(draft, filepath.Join(osd, blockFile))
}

// beginOSD notes that a disk, or a file for "", is to be an OSD with that UUID.
func (f folder) beginOSD(uuid, device string) error {
	draft := filepath.Join(osdsDir, "new")
	err := errors.Join(os.RemoveAll(f.path(draft)), os.MkdirAll(f.path(draft), 0o700), syncPath(f.path()))
	if err == nil && device != "" {
		err = f.link(draft, device)
	}
	if err != nil {
		return err
	}
	return f.rename(draft, filepath.Join(osdsDir, uuid))
}

// clearOSD removes what an interrupted try has left of a store.
func (f folder) clearOSD(store osdStore) error {
	entries, err := os.ReadDir(store.Dir)
	for _, entry := range entries {
		if entry.Name() != blockFile || store.device == "" {
			err = errors.Join(err, os.RemoveAll(filepath.Join(store.Dir, entry.Name())))
		}
	}
	return err
}

// removeOSD first takes the store out of sight, so that no half of it is ever taken for an OSD.
func (f folder) removeOSD(store osdStore) error {
	const removed = "osd.removed"
	if err := errors.Join(f.remove(removed), f.rename(store.name, removed)); err != nil {
		return err
	}
	return f.remove(removed)
}
