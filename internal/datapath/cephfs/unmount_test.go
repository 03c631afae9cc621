package cephfs

import (
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// The mount at /proc stands for one that has the device number of a client which is slow to end.
func TestALaterMountWithTheSameDeviceNumberIsNotTheClients(t *testing.T) {
	mounts, err := filesystem.ReadMounts()
	if err != nil {
		t.Fatal(err)
	}
	at := MountPoint{Path: filepath.Join(t.TempDir(), "staging"), Mounted: mounts.At("/proc")}
	endsLate := func(patience time.Duration) bool { return patience == time.Hour }
	if err := at.awaitEnd([]string{at.Path}, endsLate, time.Hour); err != nil {
		t.Errorf("a mount that came after the unmount gave %v", err)
	}
	if err := at.awaitEnd(at.paths(), endsLate, time.Hour); !errors.Is(err, volume.ErrRefused) {
		t.Errorf("a mount from before the unmount gave %v", err)
	}
}
