// Package csiconv converts between CSI messages and Palisade's own types.
package csiconv

import (
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/volume"
)

// Capability is a checked CSI volume capability.
type Capability struct {
	Access     volume.Access
	MountFlags []string
}

// ParseCapability checks a volume capability.
func ParseCapability(capability *csi.VolumeCapability) (Capability, error) {
	switch {
	case capability == nil:
		return Capability{}, volume.Missing("volume_capability")
	case capability.GetBlock() == nil && capability.GetMount() == nil:
		return Capability{}, volume.ErrInvalid.Errorf(
			"volume_capability has no access_type: allowed are block and mount")
	}
	mode := volume.Mode(capability.GetAccessMode().GetMode().String())
	access, err := volume.NewAccess(mode, capability.GetBlock() != nil, capability.GetMount().GetFsType())
	if err != nil {
		return Capability{}, fmt.Errorf("volume_capability: %w", err)
	}
	flags, err := volume.ParseMountFlags(capability.GetMount().GetMountFlags())
	return Capability{Access: access, MountFlags: flags}, err
}

// SizeRange converts a capacity range, which may be nil.
func SizeRange(sizes *csi.CapacityRange) volume.SizeRange {
	return volume.SizeRange{Required: sizes.GetRequiredBytes(), Limit: sizes.GetLimitBytes()}
}

// Health converts a volume's health.
func Health(handle string, health volume.Health) *csi.VolumeHealth {
	converted := &csi.VolumeHealth{VolumeId: handle}
	for _, condition := range health {
		converted.HealthStatuses = append(converted.HealthStatuses, &csi.VolumeHealth_VolumeHealthEntry{
			Status:  csi.VolumeHealthErrorType(csi.VolumeHealthErrorType_value[string(condition.Severity)]),
			Reason:  string(condition.Reason),
			Message: condition.Message,
		})
	}
	return converted
}

// Required returns an error that names the field if it is empty.
func Required(field, value string) error {
	if value == "" {
		return volume.Missing(field)
	}
	return nil
}
