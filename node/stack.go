package node

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/datapath/staging"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// stackOf connects package staging, which has the layers and their order, to this node.
func (o *operation) stackOf(a *attachment) *staging.Volume {
	m := machine{o, a}
	var client staging.Mapping = &mapping{o: o, a: a}
	if a.CephFS != nil {
		client = &subvolumeMount{o: o, a: a}
	}
	stack := &staging.Volume{
		Name: a.name(), MappingName: a.Mapping, Access: a.Access, Replay: a.Replay,
		Unfinished: a.Phase == phaseStaging, Client: staging.Client{Ticket: a.Ticket, Address: a.Address},
		Fencer: o.fencer, Ceph: o.ceph, State: stateFile(m), Mapping: client, CephFS: a.CephFS != nil,
		Filesystem: stagedFilesystem(m), BlockDevice: blockDevice(m), Limits: ioLimits(m),
	}
	if a.Encrypted {
		stack.Cipher = cipher(m)
	}
	return stack
}

// machine is what each layer works with. While a volume is staged afresh, a is not yet the operation's attachment.
type machine struct {
	o *operation
	a *attachment
}

// stateFile implements staging.State.
type stateFile machine

func (s stateFile) Step(doing string) { s.o.step(doing) }

func (s stateFile) SaveClient(client staging.Client) error {
	s.a.Ticket, s.a.Address = client.Ticket, client.Address
	s.o.attached = s.a
	return s.o.state.save(s.a)
}

func (s stateFile) SaveStaged() error {
	s.a.Phase, s.a.Promised = phaseStaged, true
	return s.o.state.save(s.a)
}

// Forget leaves the volume in phaseLost if it is promised, so that it can be staged afresh,
// or if a target is still mounted, so that the target is known to be ours.
func (s stateFile) Forget() error {
	o, a := s.o, s.a
	if !a.Promised && !a.hasMountedTarget() {
		o.attached = nil
		return o.state.forget(o.handle)
	}
	o.attached = &attachment{
		Handle: a.Handle, Phase: phaseLost, Promised: a.Promised, Fenced: a.Fenced, Title: a.Title,
		StagingPath: a.StagingPath, Access: a.Access, MountFlags: a.MountFlags, Targets: a.staleTargets(),
	}
	if a.CephFS != nil {
		o.attached.CephFS = &cephFSMount{}
	}
	o.state.saveIfPossible(o.attached)
	return nil
}

// refuseInUse turns the error for a device that is still open into a refusal.
func refuseInUse(name string, err error) error {
	if errors.Is(err, blockdev.ErrInUse) {
		return volume.ErrRefused.Errorf("volume %s cannot be unmapped: %w", name, err)
	}
	return err
}
