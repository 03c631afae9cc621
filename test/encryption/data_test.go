package encryption

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

func TestAVolumeMovesBetweenTheDataPathsAndCryptsetupAloneOpensIt(t *testing.T) {
	for form, claim := range map[string]h.Claim{"ext4": files(), "block": block()} {
		t.Run(form, func(t *testing.T) {
			v, text := env.Create(t, claim), bytes.Repeat([]byte("the crown jewels"), 4096)
			pod := on(v, lab.KRBD).Attach(nodeA)
			h.Must(t, pod.Write(0, text))
			if hasDMCrypt := strings.Contains(run(t, nodeA, "ls", "/sys/block"), "dm-"); onKernel() && !hasDMCrypt {
				t.Error("the node has no dm-crypt device")
			}
			key := mustKeys(t, "export", v.ID(), secretDir(t, current, h.Passphrase+"\n"))
			wantNowhere(t, key, h.Passphrase)
			pod.Detach()

			pod = on(v, lab.Fuse).Attach(nodeB)
			pod.Want(0, text)
			second := pod.Fill(1)
			wantNowhere(t, key, h.Passphrase)
			pod.Detach()
			pod = on(v, lab.KRBD).Attach(nodeA)
			pod.Want(1, second)
			pod.Detach()

			wantInNoObject(t, string(text[:16]), key, h.Passphrase)
			if plain := decrypt(t, export(t, v.Image()), key); !bytes.Contains(plain, text) || !bytes.Contains(plain, second) {
				t.Error("what cryptsetup has decrypted lacks the data")
			}
		})
	}
}

// wantInNoObject reads all objects of the pool with their tables, which have the records and the images' metadata.
func wantInNoObject(t *testing.T, texts ...string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "pool")
	h.Eventually(t, "a copy of the pool", func() error { // it fails if an image is purged meanwhile
		_, err := env.Output(h.Context(t), "rados", "--pool=rbd", "export", path)
		return err
	})
	objects, err := os.ReadFile(path)
	if err != nil || !bytes.Contains(objects, []byte("LUKS\xba\xbe")) || !bytes.Contains(objects, []byte("ciphertext")) {
		t.Fatalf("the copy of the pool lacks the header or the wrapped key: %v", err)
	}
	for i, text := range texts {
		if bytes.Contains(objects, []byte(text)) {
			t.Errorf("text %d is in the pool", i)
		}
	}
}

// decrypt needs no dm-crypt, which this machine may lack.
func decrypt(t *testing.T, image []byte, key string) []byte {
	t.Helper()
	dir := t.TempDir()
	path, keyFile := filepath.Join(dir, "image"), filepath.Join(dir, "key")
	h.Must(t, errors.Join(os.WriteFile(path, image, 0o600), os.WriteFile(keyFile, []byte(key), 0o600)))
	env.Run(t, "cryptsetup", "reencrypt", "--decrypt", "--batch-mode", "--disable-locks", "--force-offline-reencrypt",
		"--header", filepath.Join(dir, "header"), "--key-file", keyFile, path)
	plain, err := os.ReadFile(path)
	h.Must(t, err)
	return plain
}

func TestAVolumeHasItsWholeSizeAndGrowsInUse(t *testing.T) {
	v := env.Create(t, block())
	pod := v.Attach(nodeA)
	reader := *v
	reader.ReadOnly = true
	h.Must(t, reader.NodePublish(nodeA, "reader"))
	data, before := pod.Fill(15), pod.Size()
	h.Must(t, errors.Join(v.Expand(32*h.MiB), pod.Expand(32*h.MiB)))
	stored := h.Query[struct{ Size int64 }](t, env, "rbd", "info", v.Image()).Size
	if before != 16*h.MiB || pod.Size() != 32*h.MiB || stored != 32*h.MiB+headerSize {
		t.Errorf("the volume had %d bytes and has %d, in an image of %d", before, pod.Size(), stored)
	}
	v.Pod(nodeA, "reader").Want(31, pod.Fill(31))
	if h.Must(t, errors.Join(v.Expand(33*h.MiB), pod.Expand(33*h.MiB))); pod.Size() != 33*h.MiB {
		t.Errorf("after growth by less than a header, the volume has %d bytes", pod.Size())
	}
	pod.Want(15, data)

	claim := h.Claim{Size: 320 * h.MiB, Capability: h.Filesystem(h.RWO, "xfs")}.Encrypted()
	pod = env.Create(t, claim).Attach(nodeB)
	data, before = pod.Fill(0), pod.Size()
	h.Must(t, errors.Join(pod.Volume.Expand(420*h.MiB), pod.Expand(420*h.MiB)))
	if grown := pod.Size() - before; grown < 90*h.MiB {
		t.Errorf("the filesystem has grown by %d bytes", grown)
	}
	pod.Want(0, data)
	if report, _ := env.Output(h.Context(t), "palisade", "doctor"); report == "" || strings.Contains(report, "its record says") {
		t.Errorf("doctor says: %s", report)
	}
}

func used(t *testing.T, v *h.Volume) int64 {
	t.Helper()
	type usage struct {
		Images []struct {
			Used int64 `json:"used_size"`
		}
	}
	return h.Query[usage](t, env, "rbd", "du", v.Image()).Images[0].Used
}

// For a discard librbd would write encrypted zeroes.
func TestADiscardFreesSpaceOnKRBDAndTakesNoneOnFuse(t *testing.T) {
	v := env.Create(t, block())
	pod := on(v, lab.Fuse).Attach(nodeA)
	pod.Fill(0)
	before := used(t, v)
	_, _ = pod.Node.Run(h.Context(t), "blkdiscard", "--force", pod.Path) // some kernels report that it is not supported
	if after := used(t, v); after != before {
		t.Errorf("on fuse the image went from %d to %d bytes", before, after)
	}
	// Zeroes must be written, as dm-crypt reads a hole as noise.
	run(t, nodeA, "blkdiscard", "--force", "--zeroout", "--offset=4M", "--length=4M", pod.Path)
	pod.Detach()

	pod = on(v, lab.KRBD).Attach(nodeA)
	pod.Want(5, make([]byte, h.SlotSize))
	if onKernel() {
		run(t, nodeA, "blkdiscard", "--force", pod.Path)
		if after := used(t, v); after >= before {
			t.Errorf("on krbd the image went from %d to %d bytes", before, after)
		}
	}
}

func TestCopiesHaveTheirSourcesDataThroughAFlatten(t *testing.T) {
	v := env.Create(t, block())
	source := v.Attach(nodeA)
	first := source.Fill(0)
	snapshot := v.TakeSnapshot()
	second := source.Fill(0)
	if snapshot.GetSizeBytes() != 16*h.MiB {
		t.Errorf("the snapshot has %d bytes", snapshot.GetSizeBytes())
	}
	restore := block()
	restore.FromSnapshot, restore.Size = snapshot.GetSnapshotId(), 24*h.MiB
	restored := env.Create(t, restore).Attach(nodeB)
	restored.Want(0, first)
	last := restored.Fill(23)

	// This one is at the depth at which a clone is flattened. On fuse its mapper does that, with the encryption loaded.
	reached, resume := env.PauseAt(t, lab.Controller, "flatten.begun")
	clone := block()
	clone.FromVolume, clone.Size = restored.Volume.ID(), 24*h.MiB
	deep := env.Create(t, clone)
	reached()
	pod := on(deep, lab.Fuse).Attach(nodeA)
	own := pod.Fill(1)
	resume()
	h.Eventually(t, "the flatten", func() error {
		if deep.Record().Parent != nil {
			return errors.New("the record still has a parent")
		}
		return nil
	})
	pod.Detach()
	for _, mounter := range []string{lab.Fuse, lab.KRBD} {
		pod = on(deep, mounter).Attach(nodeB)
		pod.Want(0, first)
		pod.Want(1, own)
		pod.Want(23, last)
		pod.Detach()
	}
	source.Want(0, second)
}

func TestAReadOnlyCopyOfAMountedFilesystemHasAllThatWasFsynced(t *testing.T) {
	v := env.Create(t, files())
	data := v.Attach(nodeA).Fill(0)
	claim := h.Claim{FromVolume: v.ID(), Capability: h.Filesystem(h.ROX, "ext4")}.Encrypted()
	reader := env.Create(t, claim)
	for _, node := range []string{nodeA, nodeB} {
		reader.Attach(node).Want(0, data)
	}
}

func TestAGroupSnapshotAndItsChangedBlocksGoByTheVolumesOffsets(t *testing.T) {
	v, other := env.Create(t, block()), env.Create(t, files())
	pod, otherData := v.Attach(nodeA), other.Attach(nodeB).Fill(0)
	pod.Fill(10) // in the same object, all of which would count as changed if it were new
	base := v.TakeSnapshot()
	data := pod.Fill(9)
	groups := csi.NewGroupControllerClient(env.Conn(lab.Controller))
	made, err := groups.CreateVolumeGroupSnapshot(h.Context(t),
		&csi.CreateVolumeGroupSnapshotRequest{Name: h.Name("group"), SourceVolumeIds: []string{v.ID(), other.ID()}})
	h.Must(t, err)
	t.Cleanup(func() {
		_, err := groups.DeleteVolumeGroupSnapshot(h.Context(t),
			&csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: made.GetGroupSnapshot().GetGroupSnapshotId()})
		h.Must(t, err)
	})
	members := map[string]string{}
	for _, member := range made.GetGroupSnapshot().GetSnapshots() {
		members[member.GetSourceVolumeId()] = member.GetSnapshotId()
	}
	wantData(env.Create(t, h.Claim{FromSnapshot: members[other.ID()]}.Encrypted()), otherData)

	stream, err := csi.NewSnapshotMetadataClient(env.Conn(lab.Controller)).GetMetadataDelta(h.Context(t),
		&csi.GetMetadataDeltaRequest{BaseSnapshotId: base.GetSnapshotId(), TargetSnapshotId: members[v.ID()]})
	h.Must(t, err)
	message, err := stream.Recv()
	_, end := stream.Recv()
	blocks := message.GetBlockMetadata()
	if err != nil || !errors.Is(end, io.EOF) || message.GetVolumeCapacityBytes() != 16*h.MiB || len(blocks) != 1 ||
		blocks[0].GetByteOffset() != 9*h.SlotSize || blocks[0].GetSizeBytes() != int64(len(data)) {
		t.Errorf("the changes are %v, %v, and then %v", message, err, end)
	}
}

func TestLimitsHold(t *testing.T) {
	const limit, writes = 10, 25
	v := env.Create(t, block())
	pod := v.Attach(nodeA)
	h.Must(t, v.Modify("maxWriteIops="+strconv.Itoa(limit)))
	began := time.Now()
	run(t, nodeA, "dd", "if=/dev/zero", "of="+pod.Path, "oflag=direct", "bs=4096", "count="+strconv.Itoa(writes))
	// Only too much speed fails this, so a slow machine cannot.
	if rate := writes / time.Since(began).Seconds(); rate > 1.3*limit {
		t.Errorf("the pod made %.0f writes a second", rate)
	}
}

func TestAnUndeletedVolumeAndACopyByHandHaveTheKey(t *testing.T) {
	claim := block()
	claim.Parameters["retainFor"] = "1h"
	v, data := filled(t, claim)
	name := h.Name("by-hand")
	env.Run(t, "sh", "-c", `rbd export --no-progress --export-format=2 "$0" - | rbd import --no-progress --export-format=2 - "rbd/$1"`, v.Image(), name)
	attributes := map[string]string{"staticVolume": "true", "pool": "rbd", "encrypted": "true"}
	wantData(env.Existing(t, &csi.Volume{VolumeId: name, VolumeContext: attributes}, v.Capability), data)

	h.Must(t, v.Delete())
	if pv := env.Run(t, "palisade", "undelete", v.ID(), "--block", "--secret=vaults/passphrase", "--yes"); !strings.Contains(pv, "nodeStageSecretRef") {
		t.Errorf("the PV is %s", pv)
	}
	wantData(v, data)
	h.Must(t, v.Modify("retainFor=0"))
}

func TestOnlyOneNodeWritesTheHeaderOfASharedVolume(t *testing.T) {
	v := env.Create(t, h.Claim{Size: 16 * h.MiB, Capability: h.Block(h.RWX)}.Encrypted())
	h.Must(t, errors.Join(v.Publish(nodeA), v.Publish(nodeB)))
	// The second node has its ticket and its client before the first registers.
	secondReached, resumeSecond := env.PauseAt(t, nodeB, "stage.client")
	firstReached, resumeFirst := env.PauseAt(t, nodeA, "stage.decrypted")
	first, second := make(chan error), make(chan error)
	go func() { second <- v.Stage(nodeB) }()
	secondReached()
	go func() { first <- v.Stage(nodeA) }()
	firstReached()
	resumeSecond()
	h.WantCode(t, <-second, codes.Aborted, "try again")
	h.WantCode(t, v.Stage(nodeB), codes.Aborted, `node "node-1" is writing the LUKS header`)
	resumeFirst()
	h.Must(t, <-first)

	a, b := v.Attach(nodeA), v.Attach(nodeB)
	b.Want(0, a.Fill(0))
	a.Want(1, b.Fill(1))
}
