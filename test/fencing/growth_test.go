package fencing

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// A krbd lab grows volumes on both data paths: where its nodes are guests, they can grow a mounted ext4 even if the host cannot.
func TestGrowthWhileInUse(t *testing.T) {
	t.Parallel()
	for _, mounter := range slices.Compact([]string{env.Options.Mounter, lab.Fuse}) {
		for _, form := range []string{block, ext4, xfs} {
			t.Run(form+" on "+mounter, func(t *testing.T) {
				takeTurn(t)
				claim := claimOf(form, harness.RWO)
				claim.Parameters = map[string]string{"mounter": mounter}
				held := use(t, env.Create(t, claim), steadyB)
				const more = 128 * harness.MiB
				before, size := held.pod.Size(), held.GetCapacityBytes()+more
				w := startWriter(t, held.pod)

				harness.Must(t, held.Expand(size))
				err := held.pod.Expand(size)
				w.stop(t)
				held.wantWorking(t)
				if form == ext4 && !growsMountedExt4(t, steadyB) {
					t.Log("this node lacks CAP_SYS_RESOURCE, so its ext4 grows at the next staging")
					harness.WantCode(t, err, codes.FailedPrecondition, "CAP_SYS_RESOURCE", "next staged")
					held.pod.Detach()
					held.Attach(steadyB)
					err = held.pod.Expand(size)
				}
				harness.Must(t, err)

				if grown := held.pod.Size() - before; grown < more*8/10 {
					t.Fatalf("the pod sees %d more bytes, want about %d", grown, more)
				}
				last := int(size/harness.SlotSize) - 1
				held.pod.Want(last, held.pod.Fill(last))
				held.pod.Want(0, held.data)
				w.wantKept(t, held.pod)
			})
		}
	}
}

func growsMountedExt4(t *testing.T, node string) bool {
	t.Helper()
	status, err := env.Node(node).ReadFile(harness.Context(t), "/proc/self/status")
	harness.Must(t, err)
	_, line, _ := strings.Cut(string(status), "CapEff:")
	var capabilities uint64
	harness.Must(t, errorOf(fmt.Sscanf(line, "%x", &capabilities)))
	return capabilities&(1<<unix.CAP_SYS_RESOURCE) != 0
}

// Chaos found a fence in the middle of resize2fs, after which the volume could not be staged.
func TestInterruptedOfflineGrowthIsMended(t *testing.T) {
	node := borrowNode(t)
	held := use(t, create(t, ext4), node)
	held.pod.Detach()
	damage := func() {
		raw := held.As(harness.Block(harness.RWO)).Attach(steadyA)
		for _, request := range []string{"clri <7>", "ssv state 2"} { // the resize inode, and the flag that resize2fs sets first
			harness.Must(t, errorOf(raw.Node.Run(harness.Context(t), "debugfs", "-w", "-R", request, raw.Path)))
		}
		raw.Detach()
	}
	if !env.Lab.Options.Guests && !filesystem.GrowsMounted(ext4) {
		harness.Must(t, errors.Join(held.Expand(128*harness.MiB), held.Publish(node)))
		reached, resume := env.PauseAt(t, node, "stage.growing")
		staged := inBackground(func() error { return held.Stage(node) })
		reached()
		harness.Must(t, held.Unpublish(node))
		if resume(); <-staged == nil || !recordOf(t, held.Volume).Growing {
			t.Fatal("a growth that was fenced left no mark in the record")
		}
	}

	damage()
	harness.Must(t, held.Publish(steadyA))
	harness.WantCode(t, held.Stage(steadyA), codes.FailedPrecondition, "its filesystem is damaged")
	storeRecord(t, held.Volume, bytes.Replace(storedRecord(t, held.Volume), []byte("{"), []byte(`{"growing":true,`), 1))
	held.Attach(steadyA).Want(0, held.data)
	if recordOf(t, held.Volume).Growing {
		t.Error("the mark outlasts the repair, and would excuse later damage")
	}
}

func TestInterruptedGrowthThatMovesInodesIsLeftToAPerson(t *testing.T) {
	takeTurn(t)
	claim := claimOf(ext4, harness.RWO)
	// This leaves room up to 128 MiB.
	claim.Size, claim.Parameters = 64*harness.MiB, map[string]string{"mkfsOptions": "-b 1024 -O ^resize_inode"}
	held := use(t, env.Create(t, claim), steadyA)
	held.pod.Detach()
	byHand := func(command ...string) {
		raw := held.As(harness.Block(harness.RWO)).Attach(steadyA)
		harness.Must(t, errorOf(raw.Node.Run(harness.Context(t), append(command, raw.Path)...)))
		raw.Detach()
	}
	const size = 256 * harness.MiB
	harness.Must(t, held.Expand(size))
	byHand("debugfs", "-w", "-R", "ssv state 3") // as resize2fs flags it; e2fsck -p would clear that and go on
	harness.Must(t, held.Publish(steadyA))
	harness.WantCode(t, held.Stage(steadyA), codes.FailedPrecondition, "a large growth that was cut short", "e2fsck")

	harness.Must(t, held.Unpublish(steadyA))
	byHand("e2fsck", "-f", "-y")
	pod := held.Attach(steadyA)
	pod.Want(0, held.data)
	if pod.Size() < size*8/10 {
		pod.WantHealth("GrowthFailed") // only a mounted filesystem grows past its room
	}
}
