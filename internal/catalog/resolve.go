// Package catalog finds what a CSI handle names, and lists volumes and snapshots. A handle is Palisade's own id,
// ceph-csi's, or a static PV's. ErrNotFound means that it names nothing.
//
// A volume that Palisade did not create has no record until a call changes it. Only Enrol, EnrolSnapshot,
// OpenToPublish and the deletes create one. The other calls answer from a draft that is never stored.
package catalog

import (
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// resolve is the one place that reads a volume's handle. Inherited is nil for an id of Palisade's.
func resolve(s *ceph.Session, handle string, attributes cephcsi.Attributes) (*state.Volume, *cephcsi.Volume, error) {
	if id, err := volume.ParseID(handle); err == nil {
		v, err := state.Open(s, id)
		return v, nil, err
	}
	inherited, err := cephcsi.Find(s, handle, attributes)
	if err != nil {
		return nil, nil, err
	}
	return inherited.Volume, inherited, nil
}

func isOwn(handle string) bool {
	_, err := volume.ParseID(handle)
	return err == nil
}

// Locate finds a volume for a caller that cares only about a record that is stored, such as one that ends a hold.
func Locate(s *ceph.Session, handle string) (*state.Volume, error) {
	v, _, err := resolve(s, handle, nil)
	return v, err
}

// Open finds a volume. One that has no record yet gets a draft, which is never stored.
func Open(s *ceph.Session, handle string) (*state.Volume, error) {
	v, inherited, err := resolve(s, handle, nil)
	if inherited != nil {
		err = inherited.Assume()
	}
	return v, err
}

// Read opens a volume that has not been deleted, and loads its record.
func Read(s *ceph.Session, handle string) (*state.Volume, *record.Record, error) {
	v, err := Open(s, handle)
	if err != nil {
		return nil, nil, err
	}
	rec, err := v.LoadReady()
	return v, rec, err
}

// Enrol finds a volume that is about to be changed, and creates its record if it has none.
func Enrol(s *ceph.Session, handle string) (*state.Volume, error) {
	v, inherited, err := resolve(s, handle, nil)
	if inherited != nil {
		err = inherited.EnrolAndList()
	}
	return v, err
}

// OpenToPublish is Enrol for the one call that brings a PV's attributes and says how the volume is to be used.
// Call granted once the node has its grant.
func OpenToPublish(
	s *ceph.Session, request record.Request, attributes cephcsi.Attributes,
) (v *state.Volume, granted func() error, err error) {
	check := attributes.Check
	if isOwn(request.Handle) {
		check = attributes.CheckOwn
	}
	if err := check(request.Handle); err != nil {
		return nil, nil, err
	}
	v, inherited, err := resolve(s, request.Handle, attributes)
	if inherited == nil {
		return v, func() error { return nil }, err
	}
	return v, inherited.Bind, inherited.PreparePublish(request.Access, attributes)
}

// DeleteVolume deletes the volume of a handle, if there is one. The data of a static PV is left as it is.
func DeleteVolume(s *ceph.Session, handle string, deleter cephcsi.Deleter) error {
	if !isOwn(handle) {
		return deleter.DeleteVolume(s, handle)
	}
	v, err := Locate(s, handle)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	rec, err := v.Load()
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	if rec.Spec.Inherited() && rec.Phase == record.Ready {
		return volume.ErrRefused.Errorf("Palisade did not create image %s, "+
			"and deletes it only by the handle that ceph-csi gave it, if any", rec.Spec)
	}
	return deleter.Backends.Of(v).Delete(v)
}
