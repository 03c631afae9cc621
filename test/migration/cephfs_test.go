package migration

import (
	"errors"
	"path"
	"slices"
	"strings"
	"testing"

	fsadmin "github.com/ceph/go-ceph/cephfs/admin"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func snapshotsOf(t *testing.T, source string) (handles []string) {
	t.Helper()
	listed, err := env.Controller().ListSnapshots(harness.Context(t), &csi.ListSnapshotsRequest{SourceVolumeId: source})
	must(t, err)
	for _, entry := range listed.GetEntries() {
		handles = append(handles, entry.GetSnapshot().GetSnapshotId())
	}
	return handles
}

func TestAnOldSubvolumeFromItsFirstUseToItsDeletion(t *testing.T) {
	t.Parallel()
	fs := openOldFS(t)
	old := fs.volume("another-group")
	first := fs.snapshot(old)
	v := old.pv(t, files)

	got, err := env.Controller().ControllerGetVolume(harness.Context(t), &csi.ControllerGetVolumeRequest{VolumeId: old.handle})
	if err != nil || got.GetVolume().GetCapacityBytes() != size {
		t.Fatalf("got %v and %v, want %d bytes", got, err, size)
	}
	if listed := snapshotsOf(t, old.handle); !slices.Equal(listed, []string{first.handle}) {
		t.Errorf("listed %q, want %s", listed, first.handle)
	}
	must(t, v.Unpublish(node1))
	if records := fs.records(old); len(records) > 0 {
		t.Fatalf("reading has created %q", records)
	}

	pod := v.Attach(node1)
	before := pod.Fill(0)
	second := fs.snapshot(old)
	after := pod.Fill(0)
	must(t, v.Expand(2*size))
	if info, err := fs.admin.SubVolumeInfo(lab.Filesystem, old.group, old.cephName); err != nil || info.BytesQuota != fsadmin.ByteCount(2*size) {
		t.Errorf("after growing: %+v and %v", info, err)
	}
	own := v.TakeSnapshot()
	if listed := snapshotsOf(t, old.handle); len(listed) != 3 || own.GetSourceVolumeId() != old.handle {
		t.Errorf("listed %q, and took %v", listed, own)
	}
	copyOf(t, harness.Claim{FromVolume: old.handle}).Attach(node2).Want(0, after)
	harness.WantCode(t, v.Delete(), codes.FailedPrecondition, node1)
	pod.Detach()

	// Its snapshots outlive it, whether or not its record has them. A read-only restore of one is a copy.
	must(t, errors.Join(deleteSnapshot(t, own.GetSnapshotId()), v.Delete()))
	harness.WantCode(t, v.Publish(node1), codes.NotFound, "deleted")
	restored := copyOf(t, harness.Claim{FromSnapshot: second.handle, Capability: harness.Filesystem(harness.ROX, "")})
	must(t, fs.admin.RemoveSubVolumeSnapshot(lab.Filesystem, old.group, old.cephName, second.cephName))
	fs.release(second) // ceph-csi has deleted it, and the record does not know
	must(t, deleteSnapshot(t, first.handle))
	fs.awaitGone(old, first)
	restored.Attach(node2).Want(0, before)
}

func TestSnapshotsOfASubvolumeThatCephCSIRemoved(t *testing.T) {
	t.Parallel()
	fs := openOldFS(t)
	old := fs.volume("csi")
	writer := folderPV(t, path.Dir(old.path), files).Attach(node1) // the folder above, so the subvolume gets no record
	_, err := writer.Node.Run(harness.Context(t), "touch", path.Join(writer.Path, path.Base(old.path), "kept"))
	must(t, err)
	writer.Detach()
	first, shown := fs.snapshot(old), fs.snapshot(old)
	must(t, fs.admin.RemoveSubVolumeWithFlags(lab.Filesystem, "csi", old.cephName, fsadmin.SubVolRmFlags{RetainSnapshots: true}))
	must(t, old.pv(t, files).Delete()) // ceph-csi got no further than that

	view := fs.reserve("volume", "csi.volume.backingsnapshotid", shown.handle)
	tracker := "rt-backingsnapshot-" + shown.handle
	must(t, fs.journal.SetOmap(tracker, map[string][]byte{shown.handle: {1}, view.cephName: {1}}))
	viewPV := view.pv(t, harness.Filesystem(harness.ROX, ""))
	for _, err := range []error{viewPV.Publish(node1), viewPV.Delete()} {
		harness.WantCode(t, err, codes.FailedPrecondition, "only shows ceph-csi's snapshot")
	}
	harness.WantCode(t, deleteSnapshot(t, shown.handle), codes.FailedPrecondition, view.cephName, "still shows")

	must(t, deleteSnapshot(t, first.handle))
	reader := copyOf(t, harness.Claim{FromSnapshot: shown.handle}).Attach(node2)
	_, err = reader.Node.Run(harness.Context(t), "ls", path.Join(reader.Path, "kept"))
	must(t, err)

	must(t, fs.journal.RmOmapKeys(tracker, []string{view.cephName}))
	fs.release(view)
	must(t, deleteSnapshot(t, shown.handle))
	fs.awaitGone(old, first, shown)
	if fs.has(tracker) {
		t.Error("the reference tracker is left")
	}
}

func TestAllPVsOfAFolderShareItsRecord(t *testing.T) {
	t.Parallel()
	fs, alone := openOldFS(t), harness.Filesystem(harness.RWO, "")
	folder := fs.subvolume("by-hand", harness.Name("folder"))
	v, twin := folderPV(t, folder, alone), folderPV(t, folder+"//", alone)
	delete(twin.VolumeContext, "fsName")
	pod := v.Attach(node1)
	data := pod.Fill(0)
	harness.WantCode(t, twin.Publish(node2), codes.FailedPrecondition, node1)
	harness.WantCode(t, v.Expand(2*size), codes.InvalidArgument, "static PV")
	pod.Detach()
	must(t, v.Delete())
	twin.Attach(node2).Want(0, data)

	// So do a provisioned volume and a static PV of its folder, whichever comes first.
	old, own := fs.volume("csi"), env.Create(t, harness.Claim{Capability: alone}.OnCephFS())
	for rootPath, provisioned := range map[string]*harness.Volume{
		old.path: old.pv(t, alone), own.GetVolumeContext()["subvolumePath"]: own,
	} {
		static := folderPV(t, rootPath, alone)
		must(t, static.Publish(node1))
		harness.WantCode(t, provisioned.Publish(node2), codes.FailedPrecondition, node1)
		harness.WantCode(t, provisioned.Delete(), codes.FailedPrecondition, node1)
		must(t, errors.Join(static.Unpublish(node1), static.Delete(), provisioned.Publish(node2), provisioned.Expand(8*size)))
	}

	for phrase, handle := range map[string]string{"any other handle": old.handle, "a volume's id": own.ID()} {
		static := *v
		static.Volume = &csi.Volume{VolumeId: handle, VolumeContext: v.GetVolumeContext()}
		harness.WantCode(t, static.Publish(node1), codes.InvalidArgument, phrase)
	}
}

func TestAnEncryptedSubvolumeIsLeftAlone(t *testing.T) {
	t.Parallel()
	fs := openOldFS(t)
	old := fs.volume("csi", "csi.volume.encryptKMS", "vault")
	snapshot := fs.snapshot(old)
	v := old.pv(t, files)
	_, restoreErr := env.TryCreate(t, harness.Claim{FromSnapshot: snapshot.handle}.OnCephFS())
	for _, err := range []error{
		v.Publish(node1), v.Delete(), folderPV(t, old.path, files).Publish(node1), restoreErr, deleteSnapshot(t, snapshot.handle),
	} {
		harness.WantCode(t, err, codes.FailedPrecondition, "encrypts")
	}
	fs.release(old) // so that the clean-up can pass
}

// Not parallel: it kills the controller, and freezes the manager.
func TestAHandleMayBeAPoolsOrAFilesystems(t *testing.T) {
	fs := openOldFS(t)
	pool, err := env.Admin(t).GetPoolByID(fscid)
	must(t, err)
	contents, data := rawDisk(0)
	image := layOut(t, made{pool: pool}, "volume", rook, contents)
	old := fs.volume("csi")
	if strings.TrimSuffix(image.handle, image.uuid()) != strings.TrimSuffix(old.handle, old.uuid) {
		t.Fatalf("%s and %s should differ only in their uuids", image.handle, old.handle)
	}
	imagePV, v := image.pv(t, block), old.pv(t, files)
	pod := v.Attach(node1)
	pod.Fill(0)
	key, err := env.NewKey(harness.Context(t), harness.Name("rbd-only"), `profile rbd, allow command "osd blocklist"`, "profile rbd")
	must(t, err)
	imagePV.Secrets = map[string]string{"userID": key.UserID, "userKey": key.UserKey}
	restart := func() {
		env.Break(t, lab.Restart, lab.Controller)
		env.Conn(lab.Controller).ResetConnectBackoff()
	}

	// A controller that has seen neither handle, and no manager.
	restart()
	env.Break(t, lab.Freeze, lab.Manager)
	denied := *v
	denied.Secrets = imagePV.Secrets
	harness.Eventually(t, "the controller", func() error { return imagePV.Publish(node2) })
	for _, err := range []error{denied.Unpublish(node1), denied.Delete()} {
		harness.WantCode(t, err, codes.PermissionDenied, "CephFS")
	}
	reader := imagePV.Attach(node2)
	reader.Want(0, data)
	reader.Detach()
	must(t, errors.Join(imagePV.Delete(), imagePV.Delete(), imagePV.Unpublish(node2)))
	must(t, v.Unpublish(node1))
	if err := pod.Write(0, data); err == nil {
		t.Error("the mount was not fenced")
	}
	env.Break(t, lab.Thaw, lab.Manager)

	env.KillAt(t, lab.Controller, "delete.journal")
	harness.WantCode(t, v.Delete(), codes.Unavailable)
	restart()
	harness.Eventually(t, "the retry", v.Delete)
	fs.awaitGone(old)
}
