package catalog

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Survey reads many volumes for a listing, so that one unreadable volume does not fail the whole listing.
type Survey struct {
	session *ceph.Session
	// silent holds the pools that gave no answer. Asking again for each of their volumes would outlast the listing.
	silent map[volume.Place]error
}

// NewSurvey returns a survey for one listing.
func NewSurvey(s *ceph.Session) *Survey { return &Survey{session: s, silent: map[volume.Place]error{}} }

// Try runs read for a volume's or snapshot's handle. Problem is why that one cannot be read.
// Err is ErrNotFound, or else ends the listing.
func (s *Survey) Try(handle string, read func() error) (problem, err error) {
	place, known := s.placeOf(handle)
	if silence := s.silent[place]; silence != nil {
		return silence, nil
	}
	switch err := read(); {
	case err == nil, errors.Is(err, volume.ErrNotFound):
		return nil, err
	case s.session.Context().Err() != nil, errors.Is(err, ceph.Blocklisted):
		return nil, err
	case known && errors.Is(err, volume.ErrUnavailable):
		if inherited, ok := cephcsi.ParseHandle(handle); ok {
			place = inherited.Place() // the read may have found it on CephFS, and that must not silence a pool
		}
		s.silent[place] = err
		return err, nil
	default:
		return err, nil
	}
}

func (s *Survey) placeOf(handle string) (place volume.Place, known bool) {
	if id, err := volume.ParseID(handle); err == nil {
		return id.Place, true
	}
	if id, err := volume.ParseSnapshotID(handle); err == nil {
		return id.Volume.Place, true
	}
	if inherited, ok := cephcsi.ParseHandle(handle); ok {
		return inherited.Place(), true
	}
	binding, err := state.Bindings.Get(s.session, handle)
	return binding.Value.Volume.Place, err == nil && binding.Exists()
}
