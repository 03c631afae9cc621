package fencing

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestQueuedWritesOfAFrozenHolderNeverLand(t *testing.T) {
	hang{fault: lab.Freeze, cure: lab.Thaw, forms: []string{block, ext4}}.run(t, borrowNode(t))
}

func TestQueuedWritesOfACutOffHolderNeverLand(t *testing.T) {
	hang{fault: lab.Cut, cure: lab.Heal, forms: []string{block, xfs}}.run(t, borrowNode(t))
}

func TestTakeoverOfAFrozenHolderWhoseWatchLapsed(t *testing.T) {
	hang{fault: lab.Freeze, cure: lab.Thaw, forms: []string{block, xfs}, lapse: true}.run(t, borrowNodeFirst(t))
}

func TestTakeoverOfACutOffHolderWhoseWatchLapsed(t *testing.T) {
	hang{fault: lab.Cut, cure: lab.Heal, forms: []string{block, ext4}, lapse: true}.run(t, borrowNodeFirst(t))
}

// hang is a holder that hangs with writes on their way, loses its volumes, and comes back.
type hang struct {
	fault, cure lab.FaultKind
	forms       []string
	// With lapse, nobody unpublishes: the holder's watch runs out, and it is taken over.
	lapse bool
}

func (h hang) run(t *testing.T, node string) {
	controller := lab.Controller
	if h.lapse {
		controller = startImpatientController(t)
	}
	bystander := use(t, create(t, block), node)
	var volumes []*contested
	for _, form := range h.forms {
		volumes = append(volumes, &contested{inUse: use(t, create(t, form).Via(controller), node)})
	}
	for _, v := range volumes {
		v.startWriting(t)
	}
	bystanderWriter := startWriter(t, bystander.pod)

	env.Break(t, h.fault, node)
	for _, v := range volumes {
		v.writer.awaitStall(t)
		wantInUse(t, v.Publish(steadyA), v.Volume, node, v.client)
	}
	for _, v := range volumes {
		if h.lapse {
			v.awaitTakeover(t, steadyA)
		} else {
			harness.Must(t, v.Unpublish(node))
		}
		v.overwrite(t, steadyA)
	}

	env.Break(t, h.cure, node)
	for _, v := range volumes {
		v.wantUntouchedByOldHolder(t)
	}
	bystanderWriter.stop(t)
	bystander.wantWorking(t)
}

// contested is a volume on its way from a hung node to another.
type contested struct {
	inUse
	writer    *writer
	successor inUse
	checksum  uint32
}

func (v *contested) isBlock() bool { return v.Capability.GetBlock() != nil }

// startWriting also leaves dirty pages on the node, which its kernel will try to write back.
func (v *contested) startWriting(t *testing.T) {
	t.Helper()
	v.writer = startWriter(t, v.pod)
	if v.isBlock() {
		return
	}
	ctx := harness.Context(t)
	file, err := v.pod.Node.Open(ctx, v.pod.Path+"/dirty", os.O_WRONLY|os.O_CREATE)
	harness.Must(t, err)
	_, err = file.WriteAt(ctx, harness.Random(16*pageSize), 0)
	harness.Must(t, errors.Join(err, file.Close(ctx)))
}

// awaitTakeover asks for the volume until it is granted, which must not be while the holder watches it.
func (v *contested) awaitTakeover(t *testing.T, node string) {
	t.Helper()
	awaitHealth(t, v.Volume, "sends no heartbeat")
	harness.Eventually(t, "the watch to lapse and the volume to be taken over", func() error {
		err := v.Publish(node)
		if status.Code(err) != codes.OK {
			wantInUse(t, err, v.Volume, v.pod.Node.Name)
		}
		return err
	})
}

// overwrite has a new holder write where the old one's writes are headed. It keeps a block volume, so that the
// old holder finds the lock taken, and lets go of a filesystem, so that it finds the lock free.
func (v *contested) overwrite(t *testing.T, node string) {
	t.Helper()
	pod := v.Attach(node)
	wantFenced(t, v.Volume, v.client)
	pod.Want(0, v.data)
	v.writer.wantKept(t, pod)
	for _, slot := range writerSlots {
		pod.Fill(slot)
	}
	v.successor = inUse{Volume: v.Volume, pod: pod, data: pod.Fill(0), client: lockHolder(t, v.Volume, node)}
	if !v.isBlock() {
		pod.Detach()
	}
	v.checksum = checksum(t, v.Volume)
}

func (v *contested) wantUntouchedByOldHolder(t *testing.T) {
	t.Helper()
	v.writer.wantFailure(t)
	wantNoWrite(t, v.pod)
	v.pod.Detach()
	wantChecksum(t, v.Volume, v.checksum)
	if v.isBlock() {
		v.successor.wantWorking(t)
		return
	}
	wantNoLock(t, v.Volume)
	v.Attach(v.pod.Node.Name).Want(0, v.successor.data)
}

// The kubelet does not stage again after a fence: it only publishes for the next pod.
func TestNextPodOnAFencedMappingIsStagedAfresh(t *testing.T) {
	t.Parallel()
	unpublished := func(t *testing.T, old inUse) {
		harness.Must(t, old.Unpublish(steadyB))
		harness.WantCode(t, old.NodePublish(steadyB, "next"), codes.FailedPrecondition, "is not published to node")
		harness.Must(t, old.Publish(steadyB))
	}
	for _, c := range []struct {
		name, form string
		fence      func(*testing.T, inUse)
	}{
		{"block, unpublished", block, unpublished},
		{"xfs, unpublished", xfs, unpublished},
		{"ext4, blocklisted by Ceph", ext4, func(t *testing.T, old inUse) { blockForAnHour(t, old.client) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			takeTurn(t)
			old := use(t, env.Create(t, claimOf(c.form, harness.RWOP)), steadyB)
			// The old pod lives on, with the volume open.
			file, offset, err := old.pod.Open(0, os.O_WRONLY)
			harness.Must(t, err)
			c.fence(t, old)

			harness.Must(t, old.NodePublish(steadyB, "next"))
			next := inUse{Volume: old.Volume, pod: old.Pod(steadyB, "next"), data: old.data, client: lockHolder(t, old.Volume, steadyB)}
			wantFenced(t, old.Volume, old.client)
			// A krbd device that was removed from under its user has a size of 0.
			if _, err = file.WriteAt(harness.Context(t), harness.Random(pageSize), offset); c.form != block || !errors.Is(err, syscall.ENOSPC) {
				wantIOError(t, err)
			}
			next.wantWorking(t)

			_ = file.Close(harness.Context(t)) // it may report the failed write again
			harness.Must(t, old.NodeUnpublish(steadyB, old.pod.Name))
			next.wantWorking(t)
		})
	}
}
