package volume

import (
	"slices"
	"testing"
)

func TestAStaticFolderWithoutFSNameKeepsItsOptions(t *testing.T) {
	attributes := map[string]string{
		"staticVolume": "true", "rootPath": "/data", "mounter": "kernel", "kernelMountOptions": "ms_mode=secure",
	}
	options, err := DefaultNodeOptions().With(attributes)
	if err != nil || options.Mounter != KRBD || !slices.Equal(options.KernelMountOptions, []string{"ms_mode=secure"}) {
		t.Errorf("got %+v and %v", options, err)
	}
	if warnings := AttributeWarnings(attributes); len(warnings) > 0 {
		t.Errorf("got the warnings %q", warnings)
	}
}
