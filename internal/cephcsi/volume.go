package cephcsi

import (
	"cmp"
	"errors"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Volume is an image or CephFS folder that is reached by a handle of ceph-csi's, or of a static PV.
// It need not have a record yet.
type Volume struct {
	*state.Volume
	// entry is nil for a static PV.
	entry *entry
	// folder describes a static PV on CephFS that was found by its attributes.
	folder *volume.Spec
}

// Find resolves a handle that is not Palisade's, and changes nothing.
// Without its PV's attributes, a static handle is known only if it has been bound.
func Find(s *ceph.Session, handle string, attributes Attributes) (*Volume, error) {
	static, isStatic, err := attributes.Static(handle)
	if err != nil {
		return nil, err
	}
	parsed, isJournaled := ParseHandle(handle)
	find := volumeJournal.find
	switch {
	case isStatic && static.Path != "":
		return findFolder(s, static)
	case isStatic:
		return findStatic(s, static)
	case volume.DescribesCephFS(attributes) && !isJournaled:
		return nil, volume.ErrNotFound.Errorf("volume %.128q does not exist: that is not a handle of ceph-csi's, "+
			"and its PV does not have staticVolume", handle)
	case !isJournaled:
		return findBound(s, handle)
	case attributes["subvolumeName"] != "":
		find = volumeJournal.findOnCephFS
	}
	entry, err := find(s, parsed)
	switch {
	case err != nil:
		return nil, err
	case entry.onCephFS():
		return subvolumeOf(s, entry), nil
	}
	return imageOf(s, entry)
}

func imageOf(s *ceph.Session, entry *entry) (*Volume, error) {
	// Look the name up first, as ceph-csi does: an image restored from a backup no longer has the journal's id.
	imageID, err := rbd.In(entry.Pool).ImageID(entry.Image)
	if err != nil {
		return nil, err
	}
	imageID = cmp.Or(imageID, entry.ImageID)
	if imageID == "" {
		return nil, volume.ErrNotFound.Errorf("%s does not exist: there is no image %s/%s",
			entry.Handle, entry.Pool.Name, entry.Image)
	}
	return inherit(state.At(s, entry.Pool, imageID), entry.Handle.String(), entry), nil
}

func inherit(v *state.Volume, handle string, entry *entry) *Volume {
	v.Alias = handle
	return &Volume{Volume: v, entry: entry}
}

// check refuses a volume that Palisade cannot take on. Otherwise it returns a first description of it.
func (v *Volume) check() (volume.Spec, error) {
	if !v.ID.OnCephFS() {
		return v.checkImage()
	}
	if v.entry != nil || v.folder != nil {
		return v.cephFSSpec()
	}
	rec, err := v.LoadReady()
	if err != nil {
		return volume.Spec{}, err
	}
	return rec.Spec, nil
}

// checkImage refuses an image that Palisade cannot take on, and returns its names and encryption otherwise.
func (v *Volume) checkImage() (volume.Spec, error) {
	name, err := v.Image().Name()
	if err != nil {
		return volume.Spec{}, err
	}
	if name == "" {
		return volume.Spec{}, volume.ErrNotFound.Errorf(
			"%s does not exist: its image was removed from pool %s, or is in the trash", v.Alias, v.Pool.Name)
	}
	spec, image := inheritedSpec(v.Pool.Name, name), "image "+v.Pool.Name+"/"+name
	traits, err := v.Image().Traits()
	if err == nil {
		spec.Encryption, err = v.encryptionOf(image, traits.Metadata)
	}
	switch {
	case err != nil:
		return spec, err
	case traits.Mirrored:
		return spec, volume.ErrRefused.Errorf("%s is mirrored, and Palisade neither promotes nor demotes: "+
			"leave it with ceph-csi, or disable its mirroring", image)
	case v.entry != nil && v.entry.Grouped:
		return spec, volume.ErrRefused.Errorf("%s is in one of ceph-csi's volume groups: "+
			"leave it with ceph-csi, or delete the group", image)
	}
	return spec, volume.CheckWord("the name of the image", name)
}

// draft returns the record that the image is to have, or nil if it has one. It takes the image to hold data.
func (v *Volume) draft() (*record.Record, error) {
	// Load refuses the volume of another state pool, so that the caller does not list it in this one.
	switch _, err := v.Load(); {
	case errors.Is(err, record.ErrUnreadable):
		return nil, nil
	case !errors.Is(err, volume.ErrNotFound):
		return nil, err
	}
	if v.ID.OnCephFS() {
		spec, err := v.cephFSSpec()
		if err != nil {
			return nil, err
		}
		return record.New(spec, volume.Used, volume.NewToken()), nil
	}
	spec, err := v.checkImage()
	if err != nil {
		return nil, err
	}
	image, err := v.Image().Info()
	if err != nil {
		return nil, err
	}
	spec.Size, spec.Layout.Features = max(0, image.Size-spec.HeaderSize()), image.Features
	if v.entry != nil && v.entry.Source == "" {
		spec.Claim.PV = v.entry.Name
	}
	if image.Parent != nil {
		parent := volume.SnapshotID{Volume: image.Parent.Image, Token: volume.InheritedToken}
		return record.NewClone(spec, volume.Used, volume.NewToken(), parent, false), nil
	}
	return record.New(spec, volume.Used, volume.NewToken()), nil
}

func inheritedSpec(pool, image string) volume.Spec {
	return volume.Spec{Pool: pool, Image: image, Topology: volume.Everywhere(), Node: volume.DefaultNodeOptions()}
}

// scannedDraft is the draft to store: it says if the image is blank. That scan can take long, so reading skips it.
func (v *Volume) scannedDraft() (*record.Record, error) {
	draft, err := v.draft()
	if draft == nil || draft.Parent != nil || v.ID.OnCephFS() {
		return draft, err
	}
	switch hasData, err := v.Image().HasData(); {
	case err != nil:
		return nil, err
	case hasData:
		return draft, nil
	}
	return record.New(draft.Spec, volume.Blank, volume.NewToken()), nil
}

// Assume makes Load return the record that enrolling would create. It stores nothing.
func (v *Volume) Assume() error {
	draft, err := v.draft()
	if draft == nil {
		return err
	}
	return v.ReadAs(draft)
}

// enrol creates the image's record if it has none.
func (v *Volume) enrol() error {
	draft, err := v.scannedDraft()
	if draft == nil {
		return err
	}
	return volume.IgnoreConflict(v.Save(draft))
}

// EnrolAndList creates the image's record and lists its handle, unless it has a record.
func (v *Volume) EnrolAndList() error {
	if v.ID.OnCephFS() {
		return v.enrolOnCephFS()
	}
	draft, err := v.scannedDraft()
	if draft == nil {
		return err
	}
	// List it first: a retry that found the record would return early, and never list it.
	if err := state.Volumes.Put(v.Session, v.Alias, state.Listed{}); err != nil {
		return err
	}
	return volume.IgnoreConflict(v.Save(draft))
}

// PreparePublish enrols and binds the volume. It marks it as shared at its first ReadWriteMany publish, because
// ceph-csi stores no access mode.
func (v *Volume) PreparePublish(access volume.Access, attributes Attributes) error {
	if err := v.checkEncryptedAs(attributes); err != nil {
		return err
	}
	if err := v.enrol(); err != nil {
		return err
	}
	if err := v.Bind(); err != nil || access.Mode != volume.MultiNodeWriter || !access.Block {
		return err
	}
	_, err := fencing.Apply(v, (*record.Record).Share)
	return err
}

// Disown unlists the handle, unless a node holds the volume through it. The record stays, so its epoch never falls.
func (v *Volume) Disown() error {
	rec, err := v.Load()
	switch {
	case errors.Is(err, volume.ErrNotFound):
	case err != nil || holdsThrough(rec, v.Alias):
		return err
	case len(rec.Holders) == 0:
		rec.Disown()
		if err := volume.IgnoreConflict(v.Save(rec)); err != nil {
			return err
		}
		if err := volume.IgnoreConflict(v.unmarkIfIdle()); err != nil {
			return err
		}
	}
	return state.Volumes.Remove(v.Session, v.Alias)
}

// unmarkIfIdle removes the state pool's mark from an inherited image that is idle, so another installation can use it.
func (v *Volume) unmarkIfIdle() error {
	rec, err := v.Load()
	if err != nil {
		return err
	}
	idle := len(rec.Holders) == 0 && len(rec.Snapshots) == 0 && rec.Settled() && rec.Phase == record.Ready
	if !idle || !rec.Spec.Inherited() {
		return nil
	}
	return v.Unmark(rec)
}

func holdsThrough(rec *record.Record, handle string) bool {
	return slices.ContainsFunc(rec.Holders, func(h record.Holder) bool { return h.Handle == handle })
}

// SnapshotHandles returns, in order, the handles of the snapshots that ceph-csi took of the volume.
func (v *Volume) SnapshotHandles() ([]string, error) {
	if v.entry == nil {
		return nil, nil
	}
	return v.entry.snapshots()
}
