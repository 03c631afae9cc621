package node

import (
	"fmt"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// clearance is all that it takes to map a volume.
type clearance struct {
	ticket  record.Ticket
	request datapath.Request
	mounter volume.Mounter
}

// mapVolume makes a client for this volume alone, and registers it before any I/O.
func (o *operation) mapVolume(a *attachment) error {
	boot, err := o.heart.Await(o.ctx)
	if err != nil {
		return err
	}
	options, readOnly, replay := a.Options, a.mapsReadOnly(), a.Replay
	cleared, err := inCeph(o.ctx, o, func(v *state.Volume) (cleared clearance, err error) {
		if !readOnly {
			// The mapping would wait for the lock until it is killed, and then have to be fenced.
			if err := v.CheckSpace(); err != nil {
				return cleared, fmt.Errorf("volume %s cannot be staged for writing: %w", o.handle, err)
			}
		}
		if err := v.Image().PinSettings(); err != nil {
			return cleared, err
		}
		if cleared.request, err = mapRequest(v, options, readOnly); err != nil {
			return cleared, err
		}
		if cleared.mounter, err = o.mounterFor(cleared.request); err != nil {
			return cleared, err
		}
		kernel := cleared.mounter == volume.KRBD
		if kernel || cleared.request.WantsEncryption() { // otherwise librbd takes each OSD as it is
			if cleared.request.Msgr1OSDs, err = v.Pool.Link.OSDsWithoutMsgr2(); err != nil {
				return cleared, err
			}
		}
		boot.Host = v.Pool.Link.Address().Host() // as the volume's cluster sees this node
		cleared.ticket, err = o.fencer.BeginStage(v, fencing.Staging{
			Node: o.config.NodeID, Handle: o.handle, Boot: boot, Kernel: kernel, Replay: replay,
		})
		return cleared, err
	})
	if err != nil {
		return err
	}
	a.Ticket, a.Mounter, o.attached = cleared.ticket, cleared.mounter, a
	o.noteLogin(cleared.request.Login)
	if err := o.state.save(a); err != nil {
		return err
	}
	failpoint.Reach("stage.begun")

	o.step("mapping the image")
	a.Device, err = o.mapperOf(a).Map(a.Mapping, cleared.request, func(address entity.Address) error {
		a.Address = address
		if err := o.state.save(a); err != nil {
			return err
		}
		err := o.rec(func(v *state.Volume) error {
			return fencing.Register(v, cleared.ticket, record.Client{Address: address, Boot: boot, Mapping: a.Mapping})
		})
		failpoint.Reach("stage.registered")
		return err
	})
	if err != nil {
		return err
	}
	return o.state.save(a)
}

func mapRequest(v *state.Volume, options volume.NodeOptions, readOnly bool) (request datapath.Request, err error) {
	request = datapath.Request{Volume: v.ID, Pool: v.Pool.Name, ReadOnly: readOnly, Options: options}
	if request.Login, err = v.Session.Login(v.ID.Cluster); err != nil {
		return request, err
	}
	if request.Image, err = v.Image().Name(); err != nil {
		return request, err
	}
	if request.Image == "" {
		return request, volume.ErrNotFound.Errorf(`the image of volume %s was removed or moved to the trash by hand: see "rbd trash ls %s"`, v.ID, v.Pool.Name)
	}
	if request.Monitors, err = v.Pool.Link.Monitors(); err != nil {
		return request, err
	}
	defaults, err := v.Image().MapDefaults()
	if err != nil {
		return request, err
	}
	err = request.AddDefaults(defaults)
	return request, err
}
