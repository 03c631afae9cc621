package provision

import (
	"cmp"
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// longPrefix sets the claim to a purge or flatten apart, as no image's name has a colon. Release 0.1 knows it by this word.
	longPrefix = "purge:"
	// Most such work ends within briefWork, so another's is left alone for that long.
	briefWork = 5 * time.Second
)

var errOtherWorker = errors.New("another controller is purging or flattening the image")

// asOnlyWorker runs a purge or flatten unless another controller is at one. Librbd would hand the image's lock to a
// second purger in the middle of the removal, and then abort the first's process. A second flattener would wait for
// the first, and could not be cut short.
func (p *Provisioner) asOnlyWorker(v *state.Volume, work func(*state.Volume, *ceph.Pool) error) error {
	contest := func(claim claimRow) (free bool, err error) {
		err = p.evictSilentWorker(v, claim)
		return err == nil, err
	}
	return p.withClaim(v.Session, v.Pool, longPrefix+v.ID.Image, contest, func(maintenance *ceph.Pool) error { return work(v, maintenance) })
}

// evictSilentWorker leaves one that lives alone, however long it takes: a large image takes long.
func (p *Provisioner) evictSilentWorker(v *state.Volume, claim claimRow) error {
	if time.Since(claim.Value.Since).Abs() < briefWork {
		return errOtherWorker
	}
	// A controller of release 0.1 shows that it lives only by its answer.
	if _, answers, err := v.PingClient(claim.Value.Address); answers || volume.IgnoreNotFound(err) != nil {
		return cmp.Or(err, errOtherWorker)
	}
	if silent, err := ownerIsSilent(v.Session, v.Pool, v.ID.Image, claim); !silent {
		return cmp.Or(err, errOtherWorker)
	}
	return p.evictOwner(v, v.ID.Image, claim, "a controller went silent while it purged or flattened the image")
}
