package provision

import (
	"cmp"
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/store"
)

const (
	// purgePrefix sets the claim to a purge apart, as no image's name has a colon.
	purgePrefix = "purge:"
	// Most purges end within briefPurge, so another's is left alone for that long.
	briefPurge = 5 * time.Second
)

var errOtherPurger = errors.New("another controller is purging the image")

// asOnlyPurger runs purge unless another controller is at it. Librbd would hand the image's
// lock to a second one in the middle of the removal, and then abort the first's process.
func (p *Provisioner) asOnlyPurger(v *store.Volume, purge func(*store.Volume, *ceph.Pool) error) error {
	contest := func(claim claimRow) (free bool, err error) {
		err = p.evictSilentPurger(v, claim)
		return err == nil, err
	}
	return p.withClaim(v.Session, v.Pool, purgePrefix+v.ID.Image, contest, func(maintenance *ceph.Pool) error { return purge(v, maintenance) })
}

// evictSilentPurger leaves one that lives alone, however long it takes: a large image takes long.
func (p *Provisioner) evictSilentPurger(v *store.Volume, claim claimRow) error {
	if time.Since(claim.Value.Since).Abs() < briefPurge {
		return errOtherPurger
	}
	// A controller of release 0.1 shows that it lives only by its answer.
	if _, answers, err := v.PingClient(claim.Value.Address); answers || unlessNotFound(err) != nil {
		return cmp.Or(err, errOtherPurger)
	}
	if silent, err := ownerIsSilent(v.Session, v.Pool, v.ID.Image, claim); !silent {
		return cmp.Or(err, errOtherPurger)
	}
	return p.evictOwner(v, v.ID.Image, claim, "a controller went silent while it purged the image")
}
