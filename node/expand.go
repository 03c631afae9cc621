package node

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// A mapping hears of a new size from Ceph, a moment after the controller's call has returned.
const newSizePatience = 5 * time.Second

// NodeExpandVolume has the device take on the image's size, and grows the filesystem on it.
func (s *Service) NodeExpandVolume(
	ctx context.Context, req *csi.NodeExpandVolumeRequest,
) (*csi.NodeExpandVolumeResponse, error) {
	sizes := csiconv.SizeRange(req.GetCapacityRange())
	if err := cmp.Or(requireIDAndPath(req.GetVolumeId(), req.GetVolumePath()), sizes.Check()); err != nil {
		return nil, err
	}
	grown := make(chan int64, 1)
	err := s.operate(ctx, req.GetVolumeId(), req.GetSecrets(), func(o *operation) error {
		if err := s.checkAt(o.attached, o.handle, req.GetVolumePath()); err != nil {
			return err
		}
		if err := o.attached.checkExpandCapability(req.GetVolumeCapability()); err != nil {
			return err
		}
		size, err := o.expand(sizes.Required)
		grown <- size
		return err
	})
	if err != nil {
		return nil, err
	}
	return &csi.NodeExpandVolumeResponse{CapacityBytes: <-grown}, nil
}

// checkAt gives ErrNotFound unless the volume is staged, and at that path.
func (s *Service) checkAt(a *attachment, handle, path string) error {
	if a == nil || a.Phase != phaseStaged || !a.has(filepath.Clean(path)) && !a.showsDevice(path) {
		return volume.ErrNotFound.Errorf("volume %.128s is not at %.256q on node %q", handle, path, s.config.NodeID)
	}
	return nil
}

// checkExpandCapability allows none. For this call CSI wants INVALID_ARGUMENT for a wrong one.
func (a *attachment) checkExpandCapability(capability *csi.VolumeCapability) error {
	if capability == nil {
		return nil
	}
	asked, err := csiconv.ParseCapability(capability)
	if err == nil && !a.hasForm(asked.Access) {
		return volume.ErrInvalid.Errorf("volume_capability is (%s), and volume %s is staged as (%s)",
			asked.Access, a.name(), a.Access)
	}
	return err
}

func (o *operation) expand(required int64) (int64, error) {
	a := o.attached
	o.step("checking the mapping")
	found, err := o.inspect(o.ctx)
	switch {
	case err != nil:
		return 0, err
	case found.broken != nil:
		return 0, volume.ErrRefused.Errorf("volume %s cannot grow on this node: %w", found.rec.Spec, found.broken)
	}
	if a.CephFS != nil { // its client follows the quota by itself
		return found.rec.Spec.Size, checkGrown(found.rec.Spec, found.rec.Spec.Size, required)
	}
	o.step("growing the device")
	size, err := o.growDevice(found.rec.Spec.Size)
	if err := cmp.Or(err, checkGrown(found.rec.Spec, size, required)); err != nil {
		return 0, err
	}
	if a.Access.Block {
		return size, blockdev.GrowLoop(blockDevice{o, a}.viewPath())
	}
	superblock, err := filesystem.ReadSuperblock(a.Device)
	if err != nil || !a.writable() || !superblock.LagsBehind(size) {
		return size, err
	}
	return size, stagedFilesystem{o, a}.growInUse(superblock, size)
}

func checkGrown(spec volume.Spec, size, required int64) error {
	if size < required {
		return volume.ErrOutOfRange.Errorf(
			"capacity_range asks for %d bytes, and volume %s has %d: ControllerExpandVolume must grow it first",
			required, spec, size)
	}
	return nil
}

func (o *operation) growDevice(expected int64) (int64, error) {
	a := o.attached
	for deadline := time.Now().Add(newSizePatience); ; time.Sleep(50 * time.Millisecond) {
		refreshErr := o.paths.mapperOf(a).Refresh(a.Mapping)
		size, err := a.Device.Size()
		err = errors.Join(refreshErr, err)
		if err != nil || size >= expected {
			return size, err
		}
		if time.Now().After(deadline) {
			return 0, volume.ErrRefused.Errorf(
				"%s still has %d of the volume's %d bytes: it grows when the volume is next staged",
				a.Device.Path(), size, expected)
		}
	}
}
