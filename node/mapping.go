package node

import (
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// mapping implements staging.Mapping.
type mapping struct {
	o *operation
	a *attachment
	// request is from Plan.
	request datapath.Request
}

// mapPlan is all that it takes to map a volume.
type mapPlan struct {
	request datapath.Request
	mounter volume.Mounter
	// host is this node's address, as the volume's cluster sees it.
	host string
}

func (m *mapping) Plan() (fencing.Staging, error) {
	o, a := m.o, m.a
	boot, err := o.heartbeat.Await(o.ctx)
	if err != nil {
		return fencing.Staging{}, err
	}
	options, readOnly := a.Options, a.mapsReadOnly()
	plan, err := inCeph(o.ctx, o.ceph, func(v *state.Volume) (mapPlan, error) { return m.plan(v, options, readOnly) })
	if err != nil {
		return fencing.Staging{}, err
	}
	m.request, a.Mounter, boot.Host = plan.request, plan.mounter, plan.host
	o.noteLogin(a, plan.request)
	return fencing.Staging{
		Node: o.config.NodeID, Handle: o.handle, Boot: boot, Kernel: a.Mounter == volume.KRBD, Replay: a.Replay,
	}, nil
}

// noteLogin remembers the key that a mapping is to have.
func (o *operation) noteLogin(a *attachment, request datapath.Request) {
	a.Key = fingerprintOf(request.Login, len(o.ceph.secrets) == 0)
	a.Key.Backing = request.Volume.Backing
	o.keys.keepLogin(o.handle, request.Login)
}

// plan may outlast its caller, so it reads only what never changes in the attachment.
func (m *mapping) plan(v *state.Volume, options volume.NodeOptions, readOnly bool) (plan mapPlan, err error) {
	if !readOnly {
		// In a full pool the mapping would wait for the lock until it is killed, and then have to be fenced.
		v.Pool.Link.ForgetSpace()
		if err := v.CheckSpace(); err != nil {
			return plan, fmt.Errorf("volume %s cannot be staged for writing: %w", m.a.name(), err)
		}
	}
	if err := v.Image().PinSettings(); err != nil {
		return plan, err
	}
	plan.request, err = mapRequest(v, options, readOnly)
	if err != nil {
		return plan, err
	}
	plan.request.Encrypted = m.a.Encrypted
	plan.mounter, err = m.o.paths.mounterFor(plan.request)
	if err != nil {
		return plan, err
	}
	plan.host = v.Pool.Link.Address().Host()
	// Without encryption, librbd speaks to each OSD whichever protocol it has.
	if plan.mounter == volume.KRBD || plan.request.WantsEncryption() {
		plan.request.Msgr1OSDs, err = v.Pool.Link.OSDsWithoutMsgr2()
	}
	return plan, err
}

func mapRequest(v *state.Volume, options volume.NodeOptions, readOnly bool) (request datapath.Request, err error) {
	request = datapath.Request{Volume: v.ID, Pool: v.Pool.Name, ReadOnly: readOnly, Options: options}
	request.Login, err = v.Session.Login(v.ID.Place)
	if err != nil {
		return request, err
	}
	request.Image, err = v.Image().Name()
	if err != nil {
		return request, err
	}
	if request.Image == "" {
		return request, volume.ErrNotFound.Errorf(
			`the image of volume %s was removed or moved to the trash by hand: see "rbd trash ls %s"`,
			v.ID, v.Pool.Name)
	}
	request.Monitors, err = v.Pool.Link.Monitors()
	if err != nil {
		return request, err
	}
	defaults, err := v.Image().MapDefaults()
	if err != nil {
		return request, err
	}
	err = request.AddDefaults(defaults)
	return request, err
}

// registrationRefused marks the error of a client that the record would not take.
type registrationRefused struct{ error }

func (e registrationRefused) Unwrap() error { return e.error }

func markRefusal(register datapath.Register) datapath.Register {
	return func(address entity.Address) error {
		err := register(address)
		if errors.Is(err, volume.ErrRefused) {
			return registrationRefused{err}
		}
		return err
	}
}

func (m *mapping) Map(register datapath.Register) (err error) {
	a := m.a
	if a.Device, err = m.o.paths.mapperOf(a).Map(a.Mapping, m.request, markRefusal(register)); err != nil {
		return err
	}
	return m.o.state.save(a)
}

func (m *mapping) Unmap(force bool) (clean bool, err error) {
	a, mapper := m.a, m.o.paths.mapperOf(m.a)
	clean, err = mapper.Unmap(a.Mapping, force)
	if errors.Is(err, blockdev.ErrInUse) && !force && !a.Access.Block {
		if releaseErr := (stagedFilesystem{m.o, a}).releaseDevice(); releaseErr == nil {
			clean, err = mapper.Unmap(a.Mapping, false)
		}
	}
	if errors.Is(err, blockdev.ErrInUse) && !force && a.Options.ForceUnmap {
		clean, err = mapper.Unmap(a.Mapping, true)
	}
	return clean, refuseInUse(a.name(), err)
}

func (m *mapping) Health() volume.Health {
	if err := m.o.paths.check(m.a); err != nil {
		return brokenHealth(err)
	}
	return m.o.stalls.health(m.a.Mapping, time.Now())
}
