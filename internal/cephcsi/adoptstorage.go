package cephcsi

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// moveStorage is what the move of one PVC needs of Ceph.
type moveStorage interface {
	// loadPV returns the copy of the PVC's PV that an interrupted move saved, or nil.
	loadPV(ctx context.Context, pvc types.UID) (*corev1.PersistentVolume, error)
	// savePV replaces that copy. It fails if another run has changed the copy since loadPV.
	savePV(ctx context.Context, pv *corev1.PersistentVolume) error
	// checkAdoptable refuses a volume that Palisade cannot serve, or that anybody has open.
	checkAdoptable(ctx context.Context, pv *corev1.PersistentVolume) (lockedKey, error)
	// checkReturnable refuses a volume that still needs Palisade, or that anybody has open.
	checkReturnable(ctx context.Context, pv *corev1.PersistentVolume) error
	// finish lists the volume as Palisade's, or unlists it after an undo, and then drops the copy.
	finish(ctx context.Context, pv *corev1.PersistentVolume, undo bool) error
}

// savedPVs holds, by the PVC's UID, its PV as it was when the move began. An annotation on the PVC would not do:
// whoever may edit the PVC could then have any PV created.
var savedPVs = state.NewTable[*corev1.PersistentVolume](state.AdoptionsObject)

type savedPV = state.Row[*corev1.PersistentVolume]

type cephStorage struct {
	client *ceph.Client
	// row is the copy as last read or written, for the next compare-and-swap.
	row savedPV
}

func (c *cephStorage) loadPV(ctx context.Context, pvc types.UID) (_ *corev1.PersistentVolume, err error) {
	c.row, err = ceph.Run(ctx, c.client, nil, func(s *ceph.Session) (savedPV, error) {
		return savedPVs.Get(s, string(pvc))
	})
	return c.row.Value, err
}

func (c *cephStorage) savePV(ctx context.Context, pv *corev1.PersistentVolume) error {
	row, err := ceph.Run(ctx, c.client, nil, func(s *ceph.Session) (savedPV, error) {
		return savedPVs.Replace(s, c.row, pv)
	})
	if err == nil {
		c.row = row
	}
	return err
}

// lockedKey is the key of a volume that ceph-csi encrypts. It is zero for any other.
type lockedKey struct {
	volume.CephCSIKey
	stored string
}

func (c *cephStorage) checkAdoptable(ctx context.Context, pv *corev1.PersistentVolume) (lockedKey, error) {
	return ceph.Run(ctx, c.client, nil, func(s *ceph.Session) (key lockedKey, _ error) {
		v, spec, err := inspect(s, pv)
		if key.CephCSIKey = spec.Encryption.CephCSI; err == nil && key.Type == volume.KeyInMetadata {
			key.stored, err = ReadWrappedKey(v.Volume)
		}
		if err != nil {
			return key, err
		}
		return key, checkClosed(v, spec)
	})
}

func (c *cephStorage) checkReturnable(ctx context.Context, pv *corev1.PersistentVolume) error {
	return ceph.Do(ctx, c.client, nil, func(s *ceph.Session) error {
		v, err := findPV(s, pv)
		if err != nil {
			return err
		}
		rec, err := v.Load()
		if err != nil {
			return volume.IgnoreNotFound(err) // Palisade has never used it
		}
		if err := checkRecordReturnable(rec); err != nil {
			return err
		}
		return checkClosed(v, rec.Spec)
	})
}

func (c *cephStorage) finish(ctx context.Context, pv *corev1.PersistentVolume, undo bool) error {
	updateListing := (*Volume).takeOver
	if undo {
		updateListing = (*Volume).Disown
	}
	return ceph.Do(ctx, c.client, nil, func(s *ceph.Session) error {
		v, err := findPV(s, pv)
		if err == nil {
			err = updateListing(v)
		}
		if volume.IgnoreNotFound(err) != nil {
			return err
		}
		return savedPVs.Drop(s, c.row)
	})
}

// takeOver binds an adopted volume. One on CephFS gets its record now, so that no later call needs the manager for it.
func (v *Volume) takeOver() error {
	if !v.ID.OnCephFS() {
		return v.Bind()
	}
	if err := v.enrolOnCephFS(); err != nil {
		return err
	}
	return v.noteQuota()
}

func findPV(s *ceph.Session, pv *corev1.PersistentVolume) (*Volume, error) {
	return Find(s, pv.Spec.CSI.VolumeHandle, pv.Spec.CSI.VolumeAttributes)
}

// checkClosed refuses an image that a client has open, unless that is a controller or is blocklisted.
func checkClosed(v *Volume, spec volume.Spec) error {
	if v.ID.OnCephFS() {
		return checkUnmounted(v, spec)
	}
	users, err := v.Users()
	if err != nil || len(users) == 0 {
		return err
	}
	clients, err := v.Identify(users)
	for _, client := range clients {
		if !client.Controller && !client.Blocklisted {
			return volume.ErrRefused.Errorf("image %s/%s is still being used by %s: unmap it on host %s first",
				v.Pool.Name, spec.Image, client.User, client.Address.Host())
		}
	}
	return err
}

// checkUnmounted refuses a CephFS volume that a client has mounted, unless Palisade's record has that client.
func checkUnmounted(v *Volume, spec volume.Spec) error {
	var holders []record.Holder
	if rec, err := v.Load(); err == nil {
		holders = rec.Holders
	} else if !errors.Is(err, volume.ErrNotFound) {
		return err
	}
	sessions, err := cephfs.Sessions(v.Pool)
	for _, session := range sessions {
		isOurs := func(h record.Holder) bool { return h.Client != nil && h.Client.Address == session.Address }
		if mounts(session.Root, spec.Subvolume) && !slices.ContainsFunc(holders, isOurs) {
			return volume.ErrRefused.Errorf("volume %s is still mounted by %s (%s): unmount it on host %.64q first",
				spec, session.Name, session.Address, session.Host)
		}
	}
	return err
}

// mounts reports whether a client with that root has the volume. What is mounted below a static PV's folder may be
// another volume, and Ceph's manager always has the filesystem's own root.
func mounts(root string, folder volume.Subvolume) bool {
	root = path.Clean(root)
	return root != "/" && (root == folder.Path || folder.Group != "" && strings.HasPrefix(root, folder.Path+"/"))
}

// checkRecordReturnable refuses a volume whose record has something that ceph-csi would not honour.
func checkRecordReturnable(rec *record.Record) error {
	if len(rec.Holders) > 0 {
		return volume.ErrRefused.Errorf("volume %s is still published to node %q: "+
			"ceph-csi would not wait for it to be fenced", rec.Spec, rec.Holders[0].Node)
	}
	if !rec.Settled() {
		return volume.ErrRefused.Errorf("volume %s has a fence that is not confirmed yet: "+
			"attach it once more with Palisade", rec.Spec)
	}
	for _, snapshot := range rec.Snapshots {
		isCephCSIs := rec.Spec.OnCephFS() && snapshot.Inherited()
		if snapshot.State != volume.SnapshotDeleted && !isCephCSIs {
			return volume.ErrRefused.Errorf("volume %s has Palisade's snapshot %s, which ceph-csi would not keep: "+
				"restore it to a new claim or delete it first", rec.Spec, snapshot.Name)
		}
	}
	return nil
}
