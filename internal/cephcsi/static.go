package cephcsi

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

func findStatic(s *ceph.Session, static Static) (*Volume, error) {
	link, err := s.Link(static.Cluster)
	if err != nil {
		return nil, err
	}
	pool, err := link.PoolNamed("pool", static.Pool, link.Cluster().Namespace)
	if err != nil {
		return nil, err
	}
	imageID, err := rbd.In(pool).ImageID(static.Handle)
	if err != nil {
		return nil, err
	}
	if imageID == "" {
		return nil, volume.ErrNotFound.Errorf("image %s/%s, which the static PV names, does not exist",
			pool.Name, static.Handle)
	}
	return inherit(state.At(s, pool, imageID), static.Handle, nil), nil
}

// findBound resolves the handle of a static PV that Bind has stored.
func findBound(s *ceph.Session, handle string) (*Volume, error) {
	var row state.Row[state.Binding]
	var err error
	if isStaticHandle(handle) {
		row, err = state.Bindings.Get(s, handle)
	}
	if err != nil {
		return nil, err
	}
	if !row.Exists() {
		return nil, volume.ErrNotFound.Errorf("volume %.128q does not exist: that is not a Palisade volume id, "+
			"nor ceph-csi's, nor the handle of a static PV that has been attached", handle)
	}
	v, err := state.Open(s, row.Value.Volume)
	if err != nil {
		return nil, err
	}
	return inherit(v, handle, nil), nil
}

// Bind lets Find resolve the volume's handle without the PV's attributes, and adds the handle to the listing.
// A handle of ceph-csi's is bound only on CephFS, so that a key which cannot look there never takes it to be gone.
//
// A static handle may pass to another image only while no node holds the first image through it. Publish binds both
// before and after its grant, so a stalled call that saw no holder loses its compare-and-swap.
func (v *Volume) Bind() error {
	if v.entry == nil || v.ID.OnCephFS() {
		if err := v.bindHandle(); err != nil {
			return err
		}
	}
	return state.Volumes.Put(v.Session, v.Alias, state.Listed{})
}

func (v *Volume) bindHandle() error {
	for {
		row, err := state.Bindings.Get(v.Session, v.Alias)
		if err == nil && row.Exists() && row.Value.Volume != v.ID {
			err = v.checkUnheld(row.Value.Volume)
		}
		if err != nil {
			return err
		}
		_, err = state.Bindings.Replace(v.Session, row, state.Binding{Volume: v.ID, Token: volume.NewToken()})
		if !errors.Is(err, volume.ErrConflict) {
			return err
		}
	}
}

func (v *Volume) checkUnheld(earlier volume.ID) error {
	_, rec, err := state.Lookup(v.Session, earlier)
	if rec != nil && holdsThrough(rec, v.Alias) {
		return volume.ErrRefused.Errorf("the static handle %q is in use for another %s, %s (%s): stop the pods "+
			"that use that one, or give one of the two another name", v.Alias, kindOf(earlier), rec.Spec, earlier)
	}
	return err
}

func kindOf(id volume.ID) string {
	if id.OnCephFS() {
		return "folder"
	}
	return "image"
}
