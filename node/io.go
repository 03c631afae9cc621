package node

import (
	"cmp"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// EachVolumeIO calls visit with the I/O counts of each staged image. It does no I/O on them, so it cannot hang.
func (s *Service) EachVolumeIO(visit func(volume.Title, blockdev.Device, blockdev.IO)) {
	for _, a := range s.state.attachments() {
		// The device of a mapping that has ended may be another volume's by now.
		if a.Phase != phaseStaged || a.CephFS != nil || s.paths.check(a) != nil {
			continue
		}
		if counts, err := a.Device.IO(); err == nil {
			visit(cmp.Or(a.Title, volume.Title{Image: a.Handle}), a.Device, counts)
		}
	}
}
