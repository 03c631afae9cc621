package storage

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	h "github.com/palisade-csi/palisade/test/harness"
)

func TestDataMovesBetweenNodes(t *testing.T) {
	t.Parallel()
	for name, capability := range map[string]*csi.VolumeCapability{
		"ext4":    h.Filesystem(h.RWO, "ext4"),
		"xfs":     h.Filesystem(h.RWOP, "xfs"),
		"default": h.Filesystem(csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, ""),
		"block":   h.Block(h.RWO),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, data := filled(t, h.Claim{Capability: capability})
			pod := v.Attach(node2)
			pod.Want(0, data)
			if size := pod.Size(); size > v.GetCapacityBytes() || size < v.GetCapacityBytes()/2 {
				t.Errorf("stats show %d bytes of a volume of %d", size, v.GetCapacityBytes())
			}
			if want := map[string]string{"ext4": "ext4", "default": "ext4", "xfs": "xfs"}[name]; want != "" {
				if got := mountOf(t, pod, "FSTYPE"); got != want {
					t.Errorf("the filesystem is %s, want %s", got, want)
				}
			}
		})
	}
}

func TestBlockStatsAnswerAtTheKubeletsOwnPath(t *testing.T) {
	t.Parallel()
	pod, other := env.Create(t, blockClaim()).Attach(node1), env.Create(t, blockClaim()).Attach(node1)
	stats := func(device string) (*csi.NodeGetVolumeStatsResponse, error) {
		link := filepath.Join(pod.Node.Scratch, h.Name("device"))
		_, err := pod.Node.Run(h.Context(t), "ln", "-s", device, link)
		h.Must(t, err)
		return env.NodeService(node1).NodeGetVolumeStats(h.Context(t), &csi.NodeGetVolumeStatsRequest{VolumeId: pod.Volume.ID(), VolumePath: link})
	}
	if got, err := stats(pod.Path); err != nil || got.GetUsage()[0].GetTotal() != 16*h.MiB {
		t.Errorf("got %v, %v, want 16 MiB", got, err)
	}
	_, err := stats(other.Path)
	h.WantCode(t, err, codes.NotFound)
}

func TestAnUnstageThatHadToWaitIsStillClean(t *testing.T) {
	t.Parallel()
	v := env.Create(t, blockClaim())
	pod := v.Attach(node1)
	device, err := pod.Node.Run(h.Context(t), "sh", "-c", `basename "$(readlink "/sys/dev/block/$(mountpoint -x "$0")")"`, pod.Path)
	h.Must(t, err)
	straggler, err := pod.Node.Open(h.Context(t), "/dev/"+strings.TrimSpace(device), syscall.O_RDONLY)
	h.Must(t, err)
	h.Must(t, v.NodeUnpublish(node1, pod.Name))
	h.WantCode(t, v.Unstage(node1), codes.FailedPrecondition, "still open")
	h.Must(t, straggler.Close(h.Context(t)))
	h.Must(t, v.Unstage(node1))
	if client := v.Record().Holders[0].Client; client != nil {
		t.Errorf("client %s is left to be fenced", client.Address)
	}
}

func mountOf(t *testing.T, pod *h.Pod, column string) string {
	t.Helper()
	output, err := pod.Node.Run(h.Context(t), "findmnt", "--noheadings", "--output", column, pod.Path)
	h.Must(t, err)
	return strings.TrimSpace(output)
}

func TestMountFlagsAndMkfsOptionsApply(t *testing.T) {
	t.Parallel()
	pod := env.Create(t, h.Claim{
		Capability: h.Filesystem(h.RWO, "ext4", "noatime, nodev", "commit=17"),
		Parameters: map[string]string{"mkfsOptions": "-L scratch  -b 2048"},
	}).Attach(node1)
	options := mountOf(t, pod, "OPTIONS")
	for _, want := range []string{"noatime", "nodev", "commit=17"} {
		if !strings.Contains(options, want) {
			t.Errorf("mounted with %s, want %s too", options, want)
		}
	}
	blockSize, err := pod.Node.Run(h.Context(t), "stat", "--file-system", "--format=%S", pod.Path)
	if err != nil || strings.TrimSpace(blockSize) != "2048" {
		t.Errorf("the block size is %q (%v), want 2048", blockSize, err)
	}
}

func TestAMountFlagThatTheKernelRefusesLeavesNothingMapped(t *testing.T) {
	t.Parallel()
	v := env.Create(t, h.Claim{Capability: h.Filesystem(h.RWO, "ext4", "nosuchflag")})
	h.Must(t, v.Publish(node1))
	h.WantCode(t, v.Stage(node1), codes.FailedPrecondition, "mount flags")
	if locks, holder := v.Locks(), v.Record().Holders[0]; len(locks) > 0 || holder.Client != nil {
		t.Errorf("the failed staging left locks %v and client %v", locks, holder.Client)
	}
}

func TestReadOnlyStopsWrites(t *testing.T) {
	t.Parallel()
	for name, capability := range map[string]*csi.VolumeCapability{"ext4": h.Filesystem(h.RWO, "ext4"), "block": h.Block(h.RWO)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v := env.Create(t, h.Claim{Capability: capability})
			writer := v.Attach(node1)
			readOnly := *v
			readOnly.ReadOnly = true
			wantReadOnly := func(pod *h.Pod, data []byte) {
				t.Helper()
				if err := pod.Write(0, h.Random(4096)); !errors.Is(err, syscall.EROFS) && !errors.Is(err, syscall.EPERM) && !errors.Is(err, syscall.EACCES) {
					t.Fatalf("a write to a read-only target gave %v", err)
				}
				pod.Want(0, data)
			}

			// One pod reads beside another that writes.
			h.Must(t, readOnly.NodePublish(node1, "reader"))
			data := writer.Fill(0)
			wantReadOnly(readOnly.Pod(node1, "reader"), data)
			h.WantCode(t, v.NodePublish(node1, "reader"), codes.AlreadyExists, "readonly")
			h.WantCode(t, v.Unstage(node1), codes.FailedPrecondition, "still published")
			h.Must(t, v.NodeUnpublish(node1, "reader"))
			writer.Detach()

			// The whole volume is published read-only, and so takes no lock.
			wantReadOnly(readOnly.Attach(node2), data)
			if locks := v.Locks(); len(locks) > 0 {
				t.Errorf("a read-only mapping holds %v", locks)
			}
		})
	}
}

func TestGrowthWhileDetached(t *testing.T) {
	t.Parallel()
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run(filesystem, func(t *testing.T) {
			t.Parallel()
			v, data := filled(t, h.Claim{Size: 320 * h.MiB, Capability: h.Filesystem(h.RWO, filesystem)})
			h.Must(t, v.Expand(640*h.MiB))
			h.Must(t, v.Expand(400*h.MiB)) // a late call never shrinks
			pod := v.Attach(node2)
			h.Must(t, pod.Expand(640*h.MiB))
			pod.Want(0, data)
			if size := pod.Size(); size < 500*h.MiB {
				t.Errorf("the filesystem has %d MiB of 640", size/h.MiB)
			}
		})
	}
}

// This goes by what the OSD has allocated, so it has the pool to itself. "rbd du" counts whole objects, which krbd leaves as holes.
func TestDiscardGivesSpaceBack(t *testing.T) {
	const written = 48 * h.MiB
	pod := env.Create(t, h.Claim{Size: 128 * h.MiB, Parameters: map[string]string{"pool": "rbd-a"}}).Attach(node1)
	kept, big := pod.Fill(0), filepath.Join(pod.Path, "big")
	run := func(argv ...string) {
		_, err := pod.Node.Run(h.Context(t), argv...)
		h.Must(t, err)
	}
	wantUsed := func(least, most int64) {
		t.Helper()
		h.Eventually(t, fmt.Sprintf("the pool to use %d to %d MiB", least/h.MiB, most/h.MiB), func() error {
			usage := h.Query[struct {
				Pools []struct {
					Name  string
					Stats struct {
						Used int64 `json:"bytes_used"`
					}
				}
			}](t, env, "ceph", "df")
			for _, pool := range usage.Pools {
				if pool.Name == "rbd-a" && pool.Stats.Used >= least && pool.Stats.Used <= most {
					return nil
				}
			}
			return fmt.Errorf("the usage is %v", usage)
		})
	}
	run("dd", "if=/dev/zero", "of="+big, "bs=1M", fmt.Sprint("count=", written/h.MiB), "oflag=direct", "conv=fsync")
	wantUsed(written, 2*written)
	run("rm", big)
	run("sync", "--file-system", pod.Path)
	run("fstrim", pod.Path)
	wantUsed(0, written/4)
	pod.Want(0, kept)
}

func TestZeroingPartOfAnObjectLeavesZeroes(t *testing.T) {
	t.Parallel()
	pod := env.Create(t, blockClaim()).Attach(node1)
	data := pod.Fill(0)
	_, err := pod.Node.Run(h.Context(t), "fallocate", "--punch-hole", "--offset=4096", "--length=8192", pod.Path)
	h.Must(t, err)
	clear(data[4096:12288])
	pod.Want(0, data)
}

func TestStripingAndNamesFollowTheClass(t *testing.T) {
	t.Parallel()
	claim := blockClaim()
	claim.Name = h.Name("päth/with spaces@" + strings.Repeat("x", 100))
	claim.Parameters = map[string]string{"volumeNamePrefix": "team-", "objectSize": "1048576", "stripeUnit": "65536", "stripeCount": "4"}
	v, data := filled(t, claim)
	wantData(t, v, data)
	if image := info(t, env, v.Image()); image.ObjectSize != h.MiB || image.StripeUnit != 65536 || !strings.HasPrefix(v.Image(), "rbd/team-") {
		t.Errorf("image %s is %+v", v.Image(), image)
	}
	if again := env.Create(t, claim); again.ID() != v.ID() {
		t.Errorf("the same name gave %s, then %s", v.ID(), again.ID())
	}
}

func TestAnImageThatIsNotOursIsLeftAlone(t *testing.T) {
	t.Parallel()
	claim := blockClaim()
	claim.Name = h.Name("pvc")
	env.Run(t, "rbd", "import", "--no-progress", env.CephConf(), "rbd/"+claim.Name)
	before := env.Run(t, "rbd", "export", "--no-progress", "rbd/"+claim.Name, "-")
	_, err := env.TryCreate(t, claim)
	h.WantCode(t, err, codes.AlreadyExists, "not a Palisade volume")
	if env.Run(t, "rbd", "export", "--no-progress", "rbd/"+claim.Name, "-") != before {
		t.Error("the image changed")
	}
}

func TestALostLockFeatureIsTurnedOnAgain(t *testing.T) {
	t.Parallel()
	claim := blockClaim()
	claim.Parameters = map[string]string{"imageFeatures": "layering"}
	v := env.Create(t, claim)
	env.Run(t, "rbd", "feature", "disable", v.Image(), "exclusive-lock")
	v.Attach(node1).Fill(0)
	if locks := v.Locks(); len(locks) != 1 {
		t.Errorf("the volume has locks %v, want one", locks)
	}
}

// The fuse path joins the halves of large requests, and must give each its own bytes back,
// also where librbd is told not to copy them.
func TestLargeTransfersKeepTheirBytes(t *testing.T) {
	t.Parallel()
	v := env.Create(t, blockClaim())
	env.Run(t, "rbd", "config", "image", "set", v.Image(), "rbd_disable_zero_copy_writes", "false")
	pod := v.Attach(node1)
	file, _, err := pod.Open(0, os.O_RDWR)
	h.Must(t, err)
	defer func() { h.Must(t, file.Close(h.Context(t))) }()
	want := h.Random(16 * h.MiB)
	for offset, size := 0, 512<<10; offset < len(want); offset, size = offset+size, size+388<<10 {
		_, err := file.WriteAt(h.Context(t), want[offset:min(offset+size, len(want))], int64(offset))
		h.Must(t, err)
	}
	path := t.TempDir() + "/export"
	env.Run(t, "rbd", "export", "--no-progress", pod.Volume.Image(), path)
	stored, err := os.ReadFile(path)
	h.Must(t, err)
	read := make([]byte, len(want))
	for offset := 0; offset < len(read); offset += 2 * h.MiB {
		_, err := file.ReadAt(h.Context(t), read[offset:offset+2*h.MiB], int64(offset))
		h.Must(t, err)
	}
	if !bytes.Equal(stored, want) || !bytes.Equal(read, want) {
		t.Errorf("Ceph has what was written: %t; the pod reads it back: %t", bytes.Equal(stored, want), bytes.Equal(read, want))
	}
}
