package migration

import (
	"maps"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/test/harness"
)

func TestWhatCannotMoveIsLeftAlone(t *testing.T) {
	t.Parallel()
	contents, _ := rawDisk(0)
	env.Run(t, "rbd", "mirror", "pool", "enable", "rbd-b", "image")
	for _, each := range []struct{ phrase, mark, unmark string }{
		{"encrypts", "rados -p rbd-b setomapval csi.volume.UUID csi.volume.encryptKMS vault", "rados -p rbd-b rmomapkey csi.volume.UUID csi.volume.encryptKMS"},
		{"volume groups", "rados -p rbd-b setomapval csi.volume.UUID csi.groupid group", "rados -p rbd-b rmomapkey csi.volume.UUID csi.groupid"},
		{"is mirrored", "rbd mirror image enable IMAGE snapshot", "rbd mirror image disable IMAGE"},
	} {
		old := layOut(t, made{pool: "rbd-b"}, "volume", rook, contents)
		fill := strings.NewReplacer("UUID", old.uuid(), "IMAGE", old.spec())
		env.Run(t, strings.Fields(fill.Replace(each.mark))...)
		v := old.pv(t, block)
		for _, err := range []error{v.Publish(node1), v.Expand(2 * size), v.Delete()} {
			harness.WantCode(t, err, codes.FailedPrecondition, old.spec(), each.phrase)
		}
		must(t, v.Unpublish(node1)) // or the refused pod's attachment would stay for ever

		env.Run(t, strings.Fields(fill.Replace(each.unmark))...)
		must(t, v.Publish(node1))
	}
}

func TestBadHandlesAndAttributes(t *testing.T) {
	t.Parallel()
	contents, _ := rawDisk(0)
	old := oldVolume(t, rook, contents)
	v := old.pv(t, block)
	with := func(handle string, attributes map[string]string) *harness.Volume {
		other := *v
		other.Volume = &csi.Volume{VolumeId: handle, VolumeContext: maps.Clone(v.GetVolumeContext())}
		maps.Copy(other.VolumeContext, attributes)
		return &other
	}
	static := map[string]string{"staticVolume": "true"}
	missing := strings.Replace(old.handle, old.uuid(), "00000000-0000-4000-8000-000000000000", 1)
	noPool := "0001-0003-lab-00000000000000ff-" + old.uuid()
	for _, each := range []struct {
		pv     *harness.Volume
		code   codes.Code
		phrase string
	}{
		{with(missing, nil), codes.NotFound, "does not exist"},
		{with(noPool, nil), codes.NotFound, "pool"},
		{with(strings.Replace(old.handle, "-0003-", "-0004-", 1), nil), codes.NotFound, "nor ceph-csi's"},
		{with(old.image, nil), codes.NotFound, "static PV"},
		{with(strings.Replace(old.handle, "-lab-", "-far-", 1), nil), codes.InvalidArgument, `clusterID "far"`},
		{with("absent", static), codes.NotFound, "rbd/absent"},
		{with("a b,c", static), codes.InvalidArgument, "volumeHandle"},
		{with(old.handle, static), codes.InvalidArgument, "name of an image"},
		{with(old.image, map[string]string{"staticVolume": "true", "pool": ""}), codes.InvalidArgument, "pool"},
		{with(old.image, map[string]string{"staticVolume": "maybe"}), codes.InvalidArgument, "staticVolume"},
		{with(old.handle, map[string]string{"encrypted": "true"}), codes.FailedPrecondition, "not marked as encrypted"},
		{with(old.handle, map[string]string{"encrypted": "true", "encryptionType": "file"}), codes.FailedPrecondition, "fscrypt"},
		{with(old.handle, map[string]string{"mounter": "rbd-nbd"}), codes.InvalidArgument, "mounter"},
	} {
		harness.WantCode(t, each.pv.Publish(node1), each.code, each.phrase)
	}
	for _, handle := range []string{missing, noPool, old.image} {
		must(t, with(handle, nil).Unpublish(node1))
		must(t, with(handle, nil).Delete())
	}
	// A snapshot's handle looks like a volume's, and must not reach one.
	must(t, deleteSnapshot(t, old.handle))
	must(t, v.Publish(node1))
}
