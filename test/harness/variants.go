package harness

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// Via returns the volume as called through another controller.
func (v *Volume) Via(controller string) *Volume {
	variant := *v
	variant.Controller = controller
	return &variant
}

// As returns the volume as asked for with another capability.
func (v *Volume) As(capability *csi.VolumeCapability) *Volume {
	variant := *v
	variant.Capability = capability
	return &variant
}

// In returns the volume for use in a subtest of the test that made it.
func (v *Volume) In(t testing.TB) *Volume {
	variant := *v
	variant.t = t
	return &variant
}
