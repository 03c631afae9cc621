package fencing

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/test/harness"
)

var inherited = flag.Bool("inherited", false, "run on volumes that are laid out as ceph-csi's, restored from its snapshots, wherever a test needs no blank one or particular class")

// layOut runs the migration suite's script, and returns the handle and the image's name.
func layOut(t testing.TB, verb, argument, contents string) (handle, image string) {
	t.Helper()
	script, err := filepath.Abs("../migration/testdata/lay-out.sh")
	harness.Must(t, err)
	cmd := env.Command(harness.Context(t), "bash", script, "lab", "rbd", verb, harness.Name(verb), argument)
	file, err := os.Open(contents)
	harness.Must(t, err)
	defer file.Close()
	cmd.Stdin, cmd.Stderr = file, t.Output()
	output, err := cmd.Output()
	harness.Must(t, err)
	const uuidLength = 36
	handle, image = strings.TrimSpace(string(output)), "csi-vol-"
	if verb == "snapshot" {
		image = "csi-snap-"
	}
	return handle, image + handle[len(handle)-uuidLength:]
}

// inherit returns a volume of ceph-csi's that has data. A block volume is a restore of one of its snapshots.
func inherit(t testing.TB, form string) *harness.Volume {
	t.Helper()
	claim, disk := claimOf(form, harness.RWO), filepath.Join(t.TempDir(), "disk")
	// The tests expect zeroes in the first slots.
	harness.Must(t, os.WriteFile(disk, append(make([]byte, 15*harness.SlotSize), harness.Random(pageSize)...), 0o600))
	harness.Must(t, os.Truncate(disk, claim.Request().GetCapacityRange().GetRequiredBytes()))
	if form != block {
		env.Run(t, "mkfs."+form, map[string]string{ext4: "-qF", xfs: "-qf"}[form], disk)
	}
	handle, image := layOut(t, "volume", "layering", disk)
	if form == block {
		_, image = layOut(t, "snapshot", image, os.DevNull)
		handle, image = layOut(t, "restore", image, os.DevNull)
	}
	return env.Existing(t, &csi.Volume{VolumeId: handle, VolumeContext: map[string]string{
		"clusterID": "lab", "pool": "rbd", "journalPool": "rbd", "imageName": image, "imageFeatures": "layering", "imageFormat": "2",
	}}, claim.Capability)
}
