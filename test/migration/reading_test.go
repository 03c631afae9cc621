package migration

import (
	"errors"
	"testing"

	"github.com/ceph/go-ceph/rados"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/test/harness"
)

func (m made) hasRecord(t *testing.T) bool {
	t.Helper()
	id := harness.Query[struct{ ID string }](t, env, "rbd", "info", m.spec()).ID
	_, err := connect(t, m.pool).Stat("palisade.volume." + id)
	if !errors.Is(err, rados.ErrNotFound) {
		must(t, err)
	}
	return err == nil
}

// A record ties an image to this installation, so only a call that changes the volume may create one.
func TestReadingCreatesNoRecord(t *testing.T) {
	t.Parallel()
	contents, _ := rawDisk(0)
	old := oldVolume(t, rook, contents)
	snapshot := old.derive(t, "snapshot")
	ctx, controller, v := harness.Context(t), env.Controller(), old.pv(t, ext4)

	got, err := controller.ControllerGetVolume(ctx, &csi.ControllerGetVolumeRequest{VolumeId: old.handle})
	must(t, err)
	if got.GetVolume().GetCapacityBytes() != size {
		t.Errorf("got %v, want %d bytes", got, size)
	}
	v.WantHealth()
	listed, err := controller.ListSnapshots(ctx, &csi.ListSnapshotsRequest{SourceVolumeId: old.handle})
	must(t, err)
	if entries := listed.GetEntries(); len(entries) != 1 || entries[0].GetSnapshot().GetSnapshotId() != snapshot.handle {
		t.Errorf("listed %v, want %s", entries, snapshot.handle)
	}
	harness.WantCode(t, v.Stage(node1), codes.FailedPrecondition, "is not published")
	must(t, errors.Join(v.Unstage(node1), v.Unpublish(node1)))
	if old.hasRecord(t) || snapshot.hasRecord(t) {
		t.Fatal("reading has created a record")
	}

	must(t, v.Expand(2*size))
	if !old.hasRecord(t) {
		t.Error("growing the volume has created no record")
	}
	must(t, errors.Join(deleteSnapshot(t, snapshot.handle), v.Delete()))
	awaitGone(t, old, snapshot)
}
