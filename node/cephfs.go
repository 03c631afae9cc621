package node

import (
	"fmt"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/cephfs"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// subvolumeMount implements staging.Mapping for a CephFS volume.
type subvolumeMount struct {
	o *operation
	a *attachment
	// request is from Plan.
	request cephfs.Request
}

// mountPlan is all that it takes to mount a subvolume.
type mountPlan struct {
	request cephfs.Request
	mounter volume.Mounter
	// host is this node's address, as the volume's cluster sees it.
	host string
}

func (m *subvolumeMount) Plan() (fencing.Staging, error) {
	o, a := m.o, m.a
	boot, err := o.heartbeat.Await(o.ctx)
	if err != nil {
		return fencing.Staging{}, err
	}
	options, flags, readOnly := a.Options, a.MountFlags, a.Access.ReadOnly
	plan, err := inCeph(o.ctx, o.ceph, func(v *state.Volume) (plan mountPlan, err error) {
		if plan.request, err = cephfs.NewRequest(v, options, flags, readOnly); err != nil {
			return plan, err
		}
		plan.host = v.Pool.Link.Address().Host()
		plan.mounter, err = o.paths.mounterFor(plan.request.Request)
		return plan, err
	})
	if err != nil {
		return fencing.Staging{}, err
	}
	m.request, a.Mounter, boot.Host = plan.request, plan.mounter, plan.host
	a.CephFS.BindFlags = plan.request.Client.Bind
	o.noteLogin(a, plan.request.Request)
	return fencing.Staging{Node: o.config.NodeID, Handle: o.handle, Boot: boot}, nil
}

// Map mounts before it registers, as only a mount has an address. No pod gets the mount until the staging has ended.
func (m *subvolumeMount) Map(register datapath.Register) error {
	o, a := m.o, m.a
	if err := makeMountPoint(a.StagingPath); err != nil {
		return err
	}
	address, err := o.paths.cephFSClientOf(a).Mount(m.request)
	if err != nil {
		return fmt.Errorf("volume %s: %w", a.name(), err)
	}
	failpoint.Reach("stage.client")
	mounts, err := filesystem.ReadMounts()
	if err != nil {
		return err
	}
	a.CephFS.Mounted = mounts.At(a.StagingPath)
	if err := o.config.KubeletMounts.CheckSeen("staging_target_path", a.StagingPath); err != nil {
		return err
	}
	return markRefusal(register)(address)
}

func (m *subvolumeMount) Unmap(force bool) (clean bool, err error) {
	clean, err = m.o.paths.cephFSClientOf(m.a).Unmount(force)
	if err != nil {
		return false, fmt.Errorf("volume %s: %w", m.a.name(), err)
	}
	return clean, nil
}

func (m *subvolumeMount) Health() volume.Health {
	if err := m.o.paths.check(m.a); err != nil {
		return brokenHealth(err)
	}
	return nil
}
