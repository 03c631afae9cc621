package bundled

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

// startOSDs needs neither Kubernetes nor a quorum, except at the first start of an OSD that release 0.1.0 made.
func (a *Agent) startOSDs(ctx context.Context, stores []osdStore) error {
	for _, store := range stores {
		if !store.formatted || !store.present || a.stoppedOSDs[store.UUID] != "" || a.daemons.has(store.daemon()) {
			continue
		}
		if store.name == releasedOSDDir {
			if err := a.renewReleasedKeys(ctx, store); err != nil {
				return err
			}
		}
		a.daemons.start(store.daemon(), a.ceph.OSDCommand(store.OSD))
	}
	return nil
}

// renewReleasedKeys replaces the daemons' keys and tickets of the type aes, which Ceph 20 reports as an error.
func (a *Agent) renewReleasedKeys(ctx context.Context, store osdStore) error {
	if release, err := a.folder.read(releaseFile); release != "" || err != nil {
		return err
	}
	id := strconv.Itoa(store.ID)
	for _, args := range [][]string{
		{"mon", "set", "auth_preferred_cipher", "aes256k"}, {"mon", "set", "auth_service_cipher", "aes256k"},
		{"auth", "rm", "mgr." + releasedMonitor}, {"auth", "rotate", "osd." + id},
	} {
		if err := a.ceph.Ceph(ctx, args...); err != nil {
			return err
		}
	}
	if err := a.storeOSDKey(ctx, store); err != nil {
		return err
	}
	return a.folder.write(releaseFile, "20")
}

func (a *Agent) storeOSDKey(ctx context.Context, store osdStore) error {
	keyring, err := a.ceph.DaemonKeyring(ctx, "osd", strconv.Itoa(store.ID))
	if err != nil {
		return err
	}
	return a.folder.write(filepath.Join(store.name, keyringFile), keyring)
}

// Why the agent keeps an OSD stopped.
type stopReason string

const (
	// emptied is for one that is to go, and whose copies Ceph has all replaced.
	emptied stopReason = "emptied"
	// unknown is for one that Ceph has purged while this node was away.
	unknown stopReason = "unknown"
)

// tendOSDs makes the OSDs that the values ask for, and removes those that Ceph has emptied.
func (a *Agent) tendOSDs(ctx context.Context, c cluster, node NodeSpec, stores []osdStore) (err error) {
	for _, store := range stores {
		err = errors.Join(err, a.tendOSD(ctx, c, node, store))
	}
	counts := func(store osdStore) bool { return store.wanted && a.stoppedOSDs[store.UUID] == "" }
	stores = filter(stores, counts)
	// One at a time, as two of the names may lead to the same disk.
	if node.Retire || !all(stores, func(store osdStore) bool { return store.formatted }) {
		return err
	}
	if len(node.Devices) == 0 && len(stores) == 0 {
		return errors.Join(err, a.step("begin-osd", a.folder.beginOSD(cephdeploy.NewUUID(), "")))
	}
	for _, device := range node.Devices {
		labelled := osdOnDisk(device)
		if slices.ContainsFunc(stores, func(store osdStore) bool { return store.UUID == labelled }) {
			continue
		}
		if osd, inUse := c.osd(labelled); inUse {
			err = errors.Join(err, fmt.Errorf("disk %s holds osd.%d of this Ceph, which this node's lab.directory "+
				"does not have: it was left as it is", device, osd.id))
			continue
		}
		uuid := cephdeploy.NewUUID()
		disk, refusal := openEmptyDisk(ctx, device, uuid)
		if refusal == nil {
			return errors.Join(err, disk.Close(), a.step("begin-osd", a.folder.beginOSD(uuid, device)))
		}
		err = errors.Join(err, refusal)
	}
	return err
}

func (a *Agent) tendOSD(ctx context.Context, c cluster, node NodeSpec, store osdStore) error {
	osd, known := c.osd(store.UUID)
	leaves := node.Retire || !store.wanted
	switch {
	case !store.formatted && osd.upFrom > 0:
		return fmt.Errorf("osd.%d has run, but %s in lab.directory lacks its file ready: it was left as it is",
			osd.id, store.name)
	case !store.formatted && !leaves:
		return a.formatOSD(ctx, store, node.FileGiB<<30)
	// The store of a disk that is gone has only a link and a key.
	case !store.formatted, !known && (a.stoppedOSDs[store.UUID] == emptied || !store.present):
		a.daemons.stop(store.daemon())
		return a.step("remove-osd", a.folder.removeOSD(store))
	case !known:
		a.stopOSD(store, unknown)
		return fmt.Errorf("osd.%d is no longer part of Ceph, which has its data elsewhere: "+
			"delete %s in lab.directory", store.ID, store.name)
	case !leaves || osd.in:
		delete(a.stoppedOSDs, store.UUID)
	case c.isEmpty(osd) && a.stoppedOSDs[store.UUID] == "":
		if a.ceph.Ceph(ctx, "osd", "safe-to-destroy", strconv.Itoa(osd.id)) == nil {
			a.stopOSD(store, emptied)
		}
	}
	if !store.present && osd.in {
		return fmt.Errorf("the disk of osd.%d, which was %s, is gone or has been replaced", osd.id, store.device)
	}
	return nil
}

func (a *Agent) stopOSD(store osdStore, why stopReason) {
	a.daemons.stop(store.daemon())
	a.stoppedOSDs[store.UUID] = why
}

// formatOSD is for an OSD that has never run. Its UUID is in this node's report, so the leader does not purge it.
func (a *Agent) formatOSD(ctx context.Context, store osdStore, fileSize int64) (err error) {
	if store.device != "" {
		if err := a.step("claim-disk", claimDisk(ctx, store.device, store.UUID)); err != nil {
			return err
		}
	}
	store.ID, err = a.ceph.AllocateOSD(ctx, store.UUID)
	if err := a.step("allocate-osd", err); err != nil {
		return err
	}
	if err := a.folder.clearOSD(store); err != nil {
		return err
	}
	if err := a.step("store-osd-key", a.storeOSDKey(ctx, store)); err != nil {
		return err
	}
	return a.step("format-osd", a.ceph.FormatOSD(ctx, store.OSD, fileSize))
}
