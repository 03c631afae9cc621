package integrity

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	h "github.com/palisade-csi/palisade/test/harness"
)

// snapshotTrim is ample time for an OSD to drop the data of a snapshot that was removed.
const snapshotTrim = 3 * time.Second

// flatten crowds a clone's source with more clones, until the first is flattened.
func flatten(t *testing.T, source, first *h.Volume) {
	t.Helper()
	others := []*h.Volume{clone(t, source), clone(t, source)}
	h.Eventually(t, "the clone to be flattened", func() error {
		if first.Record().Parent != nil {
			return errors.New("it has a parent")
		}
		return nil
	})
	for _, other := range others {
		h.Must(t, other.Delete())
	}
	env.WantGone(t, h.Traces(others...)...)
}

func TestReaderOfAFlattenedCloneKeepsItsData(t *testing.T) {
	t.Parallel()
	// A flatten does not copy an object that is all zeroes, so the reader still asks the parent for it.
	const zeroedSlot = 4
	for name, attach := range map[string]func(t *testing.T, v *h.Volume) *h.Pod{
		"read-only grant": func(_ *testing.T, v *h.Volume) *h.Pod { return v.As(h.Block(h.ROX)).Attach(node2) },
		// The kubelet sends a PV's first access mode, and the attacher its widest.
		"read-only staging under a writable grant": func(t *testing.T, v *h.Volume) *h.Pod {
			h.Must(t, v.Publish(node2))
			reader := v.As(h.Block(h.ROX))
			h.Must(t, errors.Join(reader.Stage(node2), reader.NodePublish(node2, "pod")))
			return reader.Pod(node2, "pod")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source := env.Create(t, blockClaim())
			writer := source.Attach(node1)
			data := writer.Fill(0)
			h.Must(t, writer.Write(zeroedSlot, zeroes))
			copied := clone(t, source)
			reader := attach(t, copied)
			reader.Want(0, data)

			flatten(t, source, copied)
			time.Sleep(snapshotTrim)
			writer.Fill(0)
			writer.Fill(zeroedSlot)
			reader.Want(0, data)
			reader.Want(zeroedSlot, zeroes)
			if reader.Write(0, data) == nil {
				t.Error("the reader can write")
			}
			if copied.Record().Holders[0].Access.ReadOnly {
				wantShown(t, source, "the mappings of its flattened clone "+copied.Image(), "is kept for the mappings")
			}

			// A reader from after the flatten keeps nothing.
			reader.Detach()
			reader = copied.As(h.Block(h.ROX)).Attach(node3)
			wantSnapshotCount(t, source, 0)
			reader.Want(zeroedSlot, zeroes)
		})
	}
}

func TestFlattenAfterACrashedCopyLosesNothing(t *testing.T) {
	t.Parallel()
	for name, inUse := range map[string]bool{"idle": false, "in use": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source := env.Create(t, blockClaim())
			data := source.Attach(node1).Fill(0)
			copied := clone(t, source)
			// A client enters an object in the object map before it copies it from the parent. This is what a crash in between leaves.
			pod := copied.Attach(node2)
			pod.Fill(1)
			pod.Detach()
			env.Run(t, "rados", "--pool", "rbd", "rm", "rbd_data."+h.Traces(copied)[0]+".0000000000000000")
			if inUse {
				copied.Attach(node2).Want(0, data)
			}

			flatten(t, source, copied)
			later := copied.Attach(node2).Fill(8)
			pod.Detach()
			pod = copied.Attach(node3)
			pod.Want(0, data)
			pod.Want(8, later)
			if flags := h.Query[struct{ Flags []string }](t, env, "rbd", "info", copied.Image()).Flags; len(flags) > 0 {
				t.Errorf("the image is left with the flags %q", flags)
			}
		})
	}
}

func TestDeletedSourceOutlastsTheReaderOfAFlattenedClone(t *testing.T) {
	t.Parallel()
	source := env.Create(t, blockClaim())
	writer := source.Attach(node1)
	data := writer.Fill(0)
	writer.Detach()
	copied := clone(t, source)
	reader := copied.As(h.Block(h.ROX)).Attach(node2)
	flatten(t, source, copied)
	h.Must(t, source.Delete())
	wantSaid(t, "status", source.Image(), "for the mappings of its flattened clone")
	reader.Want(0, data)
	reader.Want(8, zeroes)
	reader.Detach()
	env.WantGone(t, h.Traces(source)...)
}

func TestDeleteKeepsSnapshotsMadeByHand(t *testing.T) {
	t.Parallel()
	// The first two end as Palisade's own names do.
	for _, name := range []string{"backup.202612260830", "clone-pvc-1.0123456789ab", "nightly"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v := env.Create(t, blockClaim())
			pod := v.Attach(node1)
			data := pod.Fill(0)
			pod.Detach()
			ours, err := v.Snapshot(h.Name("snapshot"))
			h.Must(t, err)
			env.Run(t, "rbd", "snap", "create", v.Image()+"@"+name)
			h.Must(t, errors.Join(env.DeleteSnapshot(t, v.Controller, ours.GetSnapshotId()), v.Delete()))

			wantShown(t, v, "snapshot "+name+", which Palisade did not make", "is kept for snapshot "+name)
			if names := snapshotNames(t, v); !slices.Equal(names, []string{name}) {
				t.Fatalf("the image has the snapshots %q", names)
			}
			env.Run(t, "palisade", "undelete", v.ID(), "--yes", "--block")
			pod = v.Attach(node2)
			pod.Want(0, data)
			pod.Detach()

			env.Run(t, "rbd", "snap", "rm", v.Image()+"@"+name)
			h.Must(t, v.Delete())
			env.WantGone(t, h.Traces(v)...)
		})
	}
}

func TestDeleteKeepsWhatACloneMadeByHandReads(t *testing.T) {
	t.Parallel()
	v := env.Create(t, blockClaim())
	pod := v.Attach(node1)
	data := pod.Fill(0)
	pod.Detach()
	byHand := "rbd/" + h.Name("by-hand")
	env.Run(t, "rbd", "snap", "create", v.Image()+"@base")
	env.Run(t, "rbd", "clone", "--rbd-default-clone-format", "2", v.Image()+"@base", byHand)
	env.Run(t, "rbd", "snap", "rm", v.Image()+"@base")
	h.Must(t, v.Delete())

	wantSaid(t, "status", v.Image(), "for its clone")
	if !strings.HasPrefix(env.Run(t, "rbd", "export", byHand, "-"), string(data)) {
		t.Error("the clone has lost its data")
	}
	env.Run(t, "palisade", "undelete", v.ID(), "--yes", "--block")
	env.Run(t, "rbd", "rm", byHand)
	h.Must(t, v.Delete())
	env.WantGone(t, h.Traces(v)...)
}

func TestRetainedClonesLeaveRoomForSnapshots(t *testing.T) {
	t.Parallel()
	source := env.Create(t, blockClaim())
	pod := source.Attach(node1)
	data := pod.Fill(0)
	claim := blockClaim()
	claim.FromVolume, claim.Parameters = source.ID(), map[string]string{"retainFor": "7d"}
	var retained []*h.Volume
	for range maxSnapshots + 1 {
		h.Eventually(t, "room for a clone", func() error {
			v, err := env.TryCreate(t, claim)
			if status.Code(err) == codes.ResourceExhausted {
				return err
			}
			h.Must(t, err)
			h.Must(t, v.Delete())
			retained = append(retained, v)
			return nil
		})
	}
	pod.Fill(0)
	env.Run(t, "palisade", "undelete", retained[0].ID(), "--yes", "--block")
	retained[0].Attach(node2).Want(0, data)
}

// Librbd cannot open such a clone, and says ENOENT although the clone's own header exists.
func TestCloneWhoseParentWasDestroyedCanBeDetached(t *testing.T) {
	t.Parallel()
	source := env.Create(t, blockClaim())
	copied := clone(t, source)
	copied.Attach(node1).Fill(0)
	header := "rbd_header." + h.Traces(source)[0]
	backup := "saved." + h.Name("header")
	env.Run(t, "rados", "--pool", "rbd", "cp", header, backup)
	env.Run(t, "rados", "--pool", "rbd", "rm", header)
	t.Cleanup(func() {
		env.Run(t, "rados", "--pool", "rbd", "cp", backup, header)
		env.Run(t, "rados", "--pool", "rbd", "rm", backup)
	})

	copied.WantHealth("ImageMissing")
	h.Must(t, copied.Unpublish(node1))
	if err := copied.Expand(2 * copied.GetCapacityBytes()); err == nil || !strings.Contains(err.Error(), "its parent") {
		t.Errorf("growing the clone gave %v, want an error that names its parent", err)
	}
}
