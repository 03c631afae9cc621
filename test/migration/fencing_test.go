package migration

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// inherited returns a block volume of each kind, with data in slot 0.
func inherited(t *testing.T) (volumes []*harness.Volume, data []byte) {
	contents, data := rawDisk(0)
	static := harness.Name("static")
	handMade(t, "rbd/"+static, contents)
	return []*harness.Volume{
		oldVolume(t, rook, contents).pv(t, block), oldVolume(t, odf, contents).pv(t, block), staticPV(t, "rbd", static, block),
	}, data
}

func wantFenced(t *testing.T, earlier, next *harness.Pod, slot int, data []byte) {
	t.Helper()
	if err := earlier.Write(slot, harness.Random(len(data))); err == nil {
		t.Errorf("%s still writes to %s", earlier.Node.Name, earlier.Volume.ID())
	}
	next.Want(slot, data)
}

func TestUnpublishFencesAWriter(t *testing.T) {
	t.Parallel()
	volumes, data := inherited(t)
	for _, v := range volumes {
		first := v.Attach(node1)
		acknowledged := first.Fill(1)
		harness.WantCode(t, v.Publish(node2), codes.FailedPrecondition, `still being used by node "node-1"`, "palisade release")
		harness.WantCode(t, v.Stage(node2), codes.FailedPrecondition, "not published")

		must(t, v.Unpublish(node1))
		second := v.Attach(node2)
		second.Want(0, data)
		second.Want(1, acknowledged)
		wantFenced(t, first, second, 1, second.Fill(1))
	}
}

// Not parallel: it breaks node-1.
func TestBrokenNodeIsFenced(t *testing.T) {
	volumes, data := inherited(t)
	for _, fault := range []struct{ kind, cure lab.FaultKind }{{lab.Freeze, lab.Thaw}, {lab.Cut, lab.Heal}, {lab.Kill, lab.Restart}} {
		var written [][]byte
		for _, v := range volumes {
			written = append(written, v.Attach(node1).Fill(1))
		}
		env.Break(t, fault.kind, node1)
		for i, v := range volumes {
			must(t, v.Unpublish(node1))
			second := v.Attach(node2)
			second.Want(0, data)
			second.Want(1, written[i])
			written[i] = second.Fill(1)
		}
		env.Break(t, fault.cure, node1)
		env.Conn(node1).ResetConnectBackoff()
		for i, v := range volumes {
			if fault.kind != lab.Kill { // which leaves no mapping to write to
				wantFenced(t, v.Pod(node1, "pod"), v.Pod(node2, "pod"), 1, written[i])
			}
			harness.Eventually(t, "node-1 to answer", func() error { return v.NodeUnpublish(node1, "pod") })
			harness.WantCode(t, v.Stage(node1), codes.FailedPrecondition, `still being used by node "node-2"`)
			v.Pod(node1, "pod").Detach()
			v.Pod(node2, "pod").Detach()
		}
	}
}

func TestVolumeThatCephCSIHasOpenIsRefused(t *testing.T) {
	t.Parallel()
	for _, features := range []string{rook, odf} {
		// It is empty when Palisade first sees it, and ceph-csi fills and grows it afterwards.
		old := oldVolume(t, features, make([]byte, size))
		v := old.pv(t, ext4)
		_, err := env.Controller().ControllerGetVolume(harness.Context(t), &csi.ControllerGetVolumeRequest{VolumeId: old.handle})
		must(t, err)
		data := harness.Random(4096)
		image, address := old.open(t, data)

		harness.WantCode(t, v.Publish(node1), codes.FailedPrecondition, old.spec(), address, "not Palisade's")
		harness.WantCode(t, v.Delete(), codes.FailedPrecondition, address)
		must(t, v.Unpublish(node1))
		if _, fenced := env.Blocklist(t)[address]; fenced || len(old.journal(t)) != 2 {
			t.Fatalf("after the refusals: fenced = %t, and the journal has %q", fenced, old.journal(t))
		}
		must(t, image.Resize(2*size))
		must(t, image.Close())

		must(t, v.Publish(node1))
		harness.WantCode(t, v.Stage(node1), codes.FailedPrecondition, "never formats over data")
		got, err := env.Controller().ControllerGetVolume(harness.Context(t), &csi.ControllerGetVolumeRequest{VolumeId: old.handle})
		must(t, err)
		if got.GetVolume().GetCapacityBytes() != 2*size {
			t.Errorf("the volume has %d bytes, want %d", got.GetVolume().GetCapacityBytes(), 2*size)
		}
	}
}

func TestTwoPVsForOneImageShareARecord(t *testing.T) {
	t.Parallel()
	contents, data := rawDisk(0)
	old, native := oldVolume(t, rook, contents), env.Create(t, harness.Claim{Capability: block})
	pod := native.Attach(node1)
	must(t, pod.Write(0, data))
	pod.Detach()
	for _, dynamic := range []*harness.Volume{old.pv(t, block), native} {
		static := staticPV(t, "rbd", dynamic.GetVolumeContext()["imageName"], block)
		pod := static.Attach(node1)
		wantPublished(t, static.ID(), node1)
		for _, node := range []string{node1, node2} {
			harness.WantCode(t, dynamic.Publish(node), codes.FailedPrecondition, `still being used by node "node-1"`)
			must(t, dynamic.Unpublish(node))
		}
		harness.WantCode(t, dynamic.Delete(), codes.FailedPrecondition, `still being used by node "node-1"`)
		pod.Fill(1)
		pod.Detach()
		must(t, static.Delete())
		dynamic.Attach(node2).Want(0, data)
	}
}

// ODF's class for virtual machines gives ReadWriteMany volumes a lock, which two nodes could not both hold.
func TestReadWriteMany(t *testing.T) {
	t.Parallel()
	contents, data := rawDisk(0)
	old := oldVolume(t, odf, contents)
	v := old.pv(t, harness.Block(harness.RWX))
	first, second := v.Attach(node1), v.Attach(node2)
	second.Want(0, data)
	second.Want(1, first.Fill(1))
	first.Want(2, second.Fill(2))
	if info := env.Run(t, "rbd", "info", old.spec()); strings.Contains(info, "exclusive-lock") {
		t.Errorf("the image still has its lock:\n%s", info)
	}
	must(t, v.Unpublish(node1))
	wantFenced(t, first, second, 1, second.Fill(1))
}
