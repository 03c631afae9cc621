package state

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Bindings is by the handle of a static PV, which does not say where its image is.
var Bindings = Table[Binding]{"palisade.static-handles"}

// Binding ties a static handle to an image. Its token changes at each publish.
type Binding struct {
	Volume volume.ID `json:"volume"`
	Token  string    `json:"token"`
}

func findStatic(s *ceph.Session, static cephcsi.Static) (*Inherited, error) {
	link, err := s.Link(static.Cluster)
	if err != nil {
		return nil, err
	}
	pool, err := link.PoolNamed("pool", static.Pool, link.Cluster().Namespace)
	if err != nil {
		return nil, err
	}
	imageID, err := rbd.In(pool).ImageID(static.Image)
	if err != nil {
		return nil, err
	}
	if imageID == "" {
		return nil, volume.ErrNotFound.Errorf("image %s/%s, which the static PV names, does not exist", pool.Name, static.Image)
	}
	return inherit(At(s, pool, imageID), static.Image, nil), nil
}

func findBound(s *ceph.Session, handle string) (*Inherited, error) {
	var row Row[Binding]
	var err error
	if volume.IsWord(handle) {
		if row, err = Bindings.Get(s, handle); err != nil {
			return nil, err
		}
	}
	if !row.Exists() {
		return nil, volume.ErrNotFound.Errorf("volume %.128q does not exist: that is not a Palisade volume id, nor ceph-csi's, "+
			"nor the handle of a static PV that has been attached", handle)
	}
	v, err := OpenID(s, row.Value.Volume)
	if err != nil {
		return nil, err
	}
	return inherit(v, handle, nil), nil
}

// Bind makes the volume known by its handle alone: to Open, and to listings.
//
// A static handle moves to another image only while nobody holds the first through it. Publish binds before
// and after its grant, so a call that saw no holder and then stalled loses its compare-and-swap.
func (v *Inherited) Bind() error {
	for v.Entry == nil {
		row, err := Bindings.Get(v.Session, v.Handle)
		if err == nil && row.Exists() && row.Value.Volume != v.ID {
			err = v.checkUnheld(row.Value.Volume)
		}
		if err == nil {
			_, err = Bindings.Replace(v.Session, row, Binding{Volume: v.ID, Token: volume.NewToken()})
		}
		if err == nil {
			break
		}
		if !errors.Is(err, volume.ErrConflict) {
			return err
		}
	}
	return Volumes.Put(v.Session, v.Handle, Listed{})
}

func (v *Inherited) checkUnheld(earlier volume.ID) error {
	other, err := OpenID(v.Session, earlier)
	var rec *record.Record
	if err == nil {
		rec, err = other.Load()
	}
	switch {
	case errors.Is(err, volume.ErrNotFound):
		return nil
	case err == nil && holdsThrough(rec, v.Handle):
		return volume.ErrRefused.Errorf("the static handle %q is in use for another image, %s (%s): "+
			"stop the pods that use that one, or give one of the images another name", v.Handle, rec.Spec, earlier)
	}
	return err
}
