package node

import (
	"github.com/palisade-csi/palisade/internal/volume"
)

// ioLimits implements staging.Limits.
type ioLimits machine

// Apply gives a new mapping the limits in the record. It reads them after the client was
// registered: whoever changes them later sees that client, and tells this node.
func (l ioLimits) Apply() error {
	rec, err := l.o.ceph.Load()
	if err != nil || rec.Spec.Tuning.Limits == (volume.Limits{}) {
		return err
	}
	return l.set(rec.Spec.Tuning.Limits)
}

// update is Apply for a mapping that may have limits already.
func (l ioLimits) update() error {
	rec, err := l.o.ceph.Load()
	if err != nil {
		return err
	}
	return l.set(rec.Spec.Tuning.Limits)
}

// Lift lets the unmount write out its dirty data at full speed. With force, a fuse mapper is killed instead.
func (l ioLimits) Lift(force bool) {
	if l.a.Device == "" || force && l.a.Mounter != volume.KRBD || l.o.paths.check(l.a) != nil {
		return
	}
	_ = l.set(volume.Limits{}) // a mapping that cannot lift limits has none
}

func (l ioLimits) set(limits volume.Limits) error {
	return l.o.paths.mapperOf(l.a).Limit(l.a.Mapping, l.a.Device, limits)
}
