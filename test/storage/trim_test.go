package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

func trimmedEvery(period, filesystem string) h.Claim {
	// It has three chunks.
	return h.Claim{Size: 2500 * h.MiB, Capability: h.Filesystem(h.RWO, filesystem), Parameters: map[string]string{"trimEvery": period}}
}

// deleteBigFile leaves that many bytes of the image allocated, and unused. It returns what the image had before.
func deleteBigFile(t *testing.T, pod *h.Pod, size int64) (before int64) {
	t.Helper()
	run := func(argv ...string) {
		_, err := pod.Node.Run(h.Context(t), argv...)
		h.Must(t, err)
	}
	big := filepath.Join(pod.Path, "big")
	run("dd", "if=/dev/zero", "of="+big, "bs=1M", fmt.Sprint("count=", size/h.MiB), "oflag=direct", "conv=fsync")
	before = allocated(t, pod.Volume)
	run("rm", big)
	run("sync", "--file-system", pod.Path)
	return before
}

// allocated adds up the sizes of the image's objects. "rbd du" would also count those that krbd has emptied.
func allocated(t *testing.T, v *h.Volume) (total int64) {
	t.Helper()
	prefix := h.Query[struct {
		Prefix string `json:"block_name_prefix"`
	}](t, env, "rbd", "info", v.Image()).Prefix
	pool, err := env.Admin(t).OpenIOContext("rbd")
	h.Must(t, err)
	defer pool.Destroy()
	h.Must(t, pool.ListObjects(func(object string) {
		if strings.HasPrefix(object, prefix+".") {
			stat, _ := pool.Stat(object) // it may have just been discarded
			total += int64(stat.Size)
		}
	}))
	return total
}

func awaitFreed(t *testing.T, v *h.Volume, before, size int64) {
	t.Helper()
	h.Eventually(t, "the deleted file's space to return", func() error {
		if now := allocated(t, v); now > before-size/2 {
			return fmt.Errorf("the image has %d MiB, and had %d", now/h.MiB, before/h.MiB)
		}
		return nil
	})
}

func TestTrimmingGivesSpaceBack(t *testing.T) {
	t.Parallel()
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run(filesystem, func(t *testing.T) {
			t.Parallel()
			const size = 32 * h.MiB
			v := env.Create(t, trimmedEvery("5s", filesystem))
			pod := v.Attach(node1)
			kept := pod.Fill(0)
			awaitFreed(t, v, deleteBigFile(t, pod, size), size)
			pod.Detach()
			v.Attach(node2).Want(0, kept)
		})
	}
}

// The volume's turn passes while no node has it.
func TestAMissedTrimIsMadeUpFor(t *testing.T) {
	t.Parallel()
	const size = 32 * h.MiB
	node := ownNode(t)
	v := env.Create(t, trimmedEvery("never", "ext4"))
	pod := v.Attach(node1)
	before := deleteBigFile(t, pod, size)
	pod.Detach()
	if now := allocated(t, v); now < before {
		t.Fatalf("with trimEvery: never, the image went from %d to %d bytes", before, now)
	}

	v.OnRecordObject("setomapval", "trimmed", "2026-01-01T00:00:00.5Z")
	v.VolumeContext["trimEvery"] = "5s"
	reached, resume := env.PauseAt(t, node, "trim.chunk")
	v.Attach(node)
	reached()
	if note := v.OnRecordObject("getomapval", "trimmed", "/dev/stdout"); !strings.Contains(note, "2026-01-01T") {
		t.Errorf("the first look did not trim, but began the count anew: %s", note)
	}
	resume()
	awaitFreed(t, v, before, size)
}

func TestACloneOnFuseIsTrimmedOnlyIfItsClassAsks(t *testing.T) {
	t.Parallel()
	node := ownNode(t, "--trim-every=5s")
	claim := h.Claim{Size: 256 * h.MiB, Capability: h.Filesystem(h.RWO, "ext4")}
	source := env.Create(t, claim)
	source.Attach(node).Detach()
	claim.FromVolume = source.ID()
	clone := env.Create(t, claim)
	// used counts the empty objects that a trim leaves.
	used := func() int64 {
		type image struct {
			Used int64 `json:"used_size"`
		}
		return h.Query[struct{ Images []image }](t, env, "rbd", "du", clone.Image()).Images[0].Used
	}
	awaitTurn := func() {
		pod := clone.Attach(node)
		defer pod.Detach()
		clone.OnRecordObject("setomapval", "trimmed", "2026-01-01T00:00:00Z")
		h.Eventually(t, "the clone's turn", func() error {
			if strings.Contains(clone.OnRecordObject("getomapval", "trimmed", "/dev/stdout"), "2026-01-01T") {
				return errors.New("its note is as it was")
			}
			return nil
		})
	}
	if awaitTurn(); used() > claim.Size/4 {
		t.Errorf("the clone uses %d MiB after its turn", used()/h.MiB)
	}
	clone.VolumeContext["trimEvery"] = "5s"
	if awaitTurn(); used() < claim.Size/2 {
		t.Errorf("with trimEvery, the clone uses %d MiB: it was not trimmed, or no longer needs to be spared", used()/h.MiB)
	}
}

// ownNode starts a node plugin whose failpoints no other test reaches.
func ownNode(t *testing.T, args ...string) string {
	t.Helper()
	node := h.Name("trimmer")
	env.Extra(t, lab.Driver{Name: node, Node: true, Args: args})
	return node
}

func TestATrimHoldsUpNothingAndStaysOnItsVolume(t *testing.T) {
	t.Parallel()
	node := ownNode(t)
	v := env.Create(t, trimmedEvery("5s", "ext4"))
	first := v.Attach(node1)
	data := first.Fill(0)
	first.Detach()
	reached, resume := env.PauseAt(t, node, "trim.chunk")
	v.Attach(node)
	reached()

	h.Must(t, v.Unpublish(node))
	v.Attach(node1).Want(0, data)
	h.Must(t, v.NodeUnpublish(node, "pod"))
	h.Must(t, v.Unstage(node))

	// The staging path is now a folder of the node's own disk.
	resume()
	h.Eventually(t, "the trim to give up", func() error {
		log, err := os.ReadFile(env.LogPath(node))
		if err == nil && !strings.Contains(string(log), "is not mounted at "+v.StagingPath(node)) {
			return errors.New("the log does not say that it has")
		}
		return err
	})
}
