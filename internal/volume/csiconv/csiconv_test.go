package csiconv_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

const (
	oneWriter   = csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	manyReaders = csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	manyWriters = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
)

func mount(mode csi.VolumeCapability_AccessMode_Mode, filesystem string, flags ...string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: filesystem, MountFlags: flags}},
	}
}

func block(mode csi.VolumeCapability_AccessMode_Mode) *csi.VolumeCapability {
	capability := mount(mode, "")
	capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	return capability
}

func TestCapabilitiesThatAreServed(t *testing.T) {
	for capability, want := range map[*csi.VolumeCapability]csiconv.Capability{
		mount(oneWriter, " XFS", "noatime,nofail"): {
			Access: volume.Access{Mode: volume.SingleNodeWriter, Filesystem: volume.XFS}, MountFlags: []string{"noatime"},
		},
		mount(manyReaders, ""): {Access: volume.Access{Mode: volume.MultiNodeReader, ReadOnly: true}},
		block(manyWriters):     {Access: volume.Access{Mode: volume.MultiNodeWriter, Block: true}},
	} {
		got, err := csiconv.ParseCapability(capability)
		if err != nil || got.Access != want.Access || !slices.Equal(got.MountFlags, want.MountFlags) {
			t.Errorf("%v: got %+v, %v", capability, got, err)
		}
	}
}

func TestCapabilitiesThatAreRefused(t *testing.T) {
	for why, capability := range map[string]*csi.VolumeCapability{
		"volume_capability is required": nil,
		"has no access_type":            {},
		"access_mode is UNKNOWN":        block(csi.VolumeCapability_AccessMode_UNKNOWN),
		"is MULTI_NODE_SINGLE_WRITER":   block(csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER),
		`fs_type is "btrfs"`:            mount(oneWriter, "btrfs"),
		`has "bind"`:                    mount(oneWriter, "", "bind"),
	} {
		_, err := csiconv.ParseCapability(capability)
		if !errors.Is(err, volume.ErrInvalid) || !strings.Contains(err.Error(), why) {
			t.Errorf("got %v, want %q", err, why)
		}
	}
}

func TestFieldsThatARequestLeavesOut(t *testing.T) {
	if got := csiconv.SizeRange(nil); got != (volume.SizeRange{}) {
		t.Errorf("no capacity_range gave %+v", got)
	}
	if err := csiconv.Required("volume_id", ""); !errors.Is(err, volume.ErrInvalid) {
		t.Errorf("an empty field gave %v", err)
	}
	if err := csiconv.Required("volume_id", "v"); err != nil {
		t.Error(err)
	}
}

func TestEverySeverityIsOneThatCSIKnows(t *testing.T) {
	for _, severity := range []volume.Severity{volume.Degraded, volume.Inaccessible, volume.DataLoss} {
		var health volume.Health
		health.Add(severity, volume.PoolFull, "first")
		health.Merge(volume.Health{{Severity: severity, Reason: volume.PoolFull, Message: "second"}})
		got := csiconv.Health("v", health).GetHealthStatuses()
		if len(got) != 1 || got[0].GetStatus().String() != string(severity) || got[0].GetMessage() != "first; second" {
			t.Errorf("%s: got %v", severity, got)
		}
	}
}
