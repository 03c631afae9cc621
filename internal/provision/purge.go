package provision

import (
	"errors"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/store"
	"github.com/palisade-csi/palisade/internal/volume"
)

// purgePrefix sets the claim to a purge apart, as no image's name has a colon.
const purgePrefix = "purge:"

var errOtherPurger = errors.New("another controller is purging the image")

// asOnlyPurger runs purge unless another controller is at it. Librbd would hand the image's
// lock to a second one in the middle of the removal, and then abort the first's process.
func (p *Provisioner) asOnlyPurger(v *store.Volume, purge func(*store.Volume, *ceph.Pool) error) error {
	maintenance, err := v.Maintenance()
	if err != nil {
		return err
	}
	claim, err := store.Claims.Get(v.Session, nameKey(v.Pool.Place, purgePrefix+v.ID.Image))
	if err == nil && claim.Exists() && claim.Value.Address != maintenance.Address() {
		err = p.evictSilentPurger(v, maintenance, claim.Value)
	}
	if err == nil {
		claim, err = store.Claims.Replace(v.Session, claim, store.Connection{Address: maintenance.Address(), Since: time.Now().UTC()})
	}
	if errors.Is(err, fence.ErrConflict) {
		return errOtherPurger
	}
	if err != nil {
		return err
	}
	return errors.Join(purge(v, maintenance), store.Claims.Drop(v.Session, claim))
}

// evictSilentPurger leaves one that answers alone, however long it takes: a large image takes long.
func (p *Provisioner) evictSilentPurger(v *store.Volume, maintenance *ceph.Pool, purger store.Connection) error {
	if time.Since(purger.Since).Abs() < claimPatience {
		return errOtherPurger
	}
	users, err := v.Users()
	var strangers []fence.Stranger
	if err == nil {
		strangers, err = v.Identify(users)
	}
	if err := unlessNotFound(err); err != nil {
		return err
	}
	if slices.ContainsFunc(strangers, func(s fence.Stranger) bool { return s.Address == purger.Address && s.Answers }) {
		return errOtherPurger
	}
	spec := volume.Spec{Pool: v.Pool.Name, Image: v.ID.Image}
	if err := p.warden.Evict(v, spec, purger.Address, "a controller went silent while it purged the image"); err != nil {
		return err
	}
	return maintenance.AwaitLatestMap()
}
