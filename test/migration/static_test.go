package migration

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/test/harness"
)

func TestStaticImageIsNeverDeleted(t *testing.T) {
	t.Parallel()
	contents, data := ext4Disk(t)
	name := harness.Name("static")
	handMade(t, "rbd-a/"+name, contents)
	v := staticPV(t, "rbd-a", name, ext4)
	must(t, v.Delete())
	pod := v.Attach(node1)
	must(t, v.Delete())
	must(t, v.Expand(2*size))
	snapshot, err := v.Snapshot(harness.Name("snapshot"))
	must(t, err)
	pod.Detach()

	// Not even by the id that a snapshot's gives away.
	id := snapshot.GetSnapshotId()
	byID := *v
	byID.Volume = &csi.Volume{VolumeId: "v1" + id[len("s1"):strings.LastIndexByte(id, ':')]}
	harness.WantCode(t, byID.Delete(), codes.FailedPrecondition, "did not create")

	must(t, deleteSnapshot(t, id))
	must(t, v.Delete())
	v.Attach(node2).Want(0, data)
}

func TestStaticHandleNamesOneImageAtATime(t *testing.T) {
	t.Parallel()
	name := harness.Name("static")
	contentsA, dataA := rawDisk(0)
	contentsB, dataB := rawDisk(0)
	handMade(t, "rbd-a/"+name, contentsA)
	handMade(t, "rbd-b/"+name, contentsB)
	a, b := staticPV(t, "rbd-a", name, block), staticPV(t, "rbd-b", name, block)

	pod := a.Attach(node1)
	harness.WantCode(t, b.Publish(node2), codes.FailedPrecondition, "in use for another image, rbd-a/"+name)
	pod.Want(0, dataA)
	pod.Detach()
	b.Attach(node1).Want(0, dataB)
}
