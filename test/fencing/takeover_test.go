package fencing

import (
	"errors"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestNoTakeoverWhileTheHoldersWatchLives(t *testing.T) {
	node := borrowNode(t)
	held := use(t, create(t, block).Via(startImpatientController(t)), node)
	w := startWriter(t, held.pod)

	harness.Must(t, env.StopDriver(harness.Context(t), node))
	awaitHealth(t, held.Volume, "sends no heartbeat")
	if !watches(t, held.Volume, held.client) {
		t.Fatal("the mapping's watch ended with the plugin")
	}
	wantInUse(t, held.Publish(steadyA), held.Volume, node, held.client)
	wantInUse(t, held.Delete(), held.Volume, node, held.client)

	w.stop(t)
	held.wantWorking(t)
	env.Break(t, lab.Restart, node)
}

// A late publish leaves a grant that no unpublish will follow.
func TestIdleHolderIsTakenOver(t *testing.T) {
	takeTurn(t)
	impatient := startImpatientController(t)
	earlier := use(t, create(t, block), steadyA)
	earlier.pod.Detach()
	v := earlier.Volume

	granted := time.Now()
	harness.Must(t, v.Publish(steadyA))
	harness.Eventually(t, "the takeover", func() error {
		err := v.Via(impatient).Publish(steadyB)
		if err != nil {
			wantInUse(t, err, v, steadyA, "no client")
		}
		return err
	})
	if idle := time.Since(granted); idle < takeoverAfter {
		t.Fatalf("the holder was taken over after %s, before its %s", idle, takeoverAfter)
	}
	wantHolders(t, v, steadyB+":granted")
	harness.WantCode(t, v.Stage(steadyA), codes.FailedPrecondition, steadyB)
	v.Attach(steadyB).Want(0, earlier.data)
	wantNotFenced(t, earlier.client)
}

// Another machine starts under the id of a node. Its boot id differs, which proves nothing about the first.
func TestSecondClaimantOfANodeID(t *testing.T) {
	node := borrowNode(t)
	first := use(t, create(t, block), node)
	twin := harness.Name("twin")
	harness.Must(t, env.StartDriver(harness.Context(t), lab.Driver{Name: twin, Node: true, Args: []string{"--node-id=" + node}}))
	t.Cleanup(func() { harness.Must(t, env.StopDriver(harness.Context(t), twin)) })

	t.Log("while the first is alive, the second is refused")
	harness.Eventually(t, "the twin to be refused", func() error {
		_, err := env.NodeService(twin).NodeGetInfo(harness.Context(t), &csi.NodeGetInfoRequest{})
		if status.Code(err) != codes.FailedPrecondition {
			return errors.Join(errors.New("it is not refused"), err)
		}
		harness.WantCode(t, err, codes.FailedPrecondition, "in use by a live node plugin", env.Address(node).String())
		return nil
	})
	stage := &csi.NodeStageVolumeRequest{VolumeId: first.ID(), StagingTargetPath: t.TempDir(), VolumeCapability: first.Capability}
	stage.Secrets = first.NodeSecrets
	_, err := env.NodeService(twin).NodeStageVolume(harness.Context(t), stage)
	harness.WantCode(t, err, codes.FailedPrecondition, "in use by a live node plugin")
	first.wantWorking(t)

	t.Log("once the first is silent, the second gets the id, and fences the first's mapping before it makes its own")
	harness.Must(t, env.StopDriver(harness.Context(t), node))
	harness.Must(t, env.AwaitReady(harness.Context(t), twin))
	_, err = env.NodeService(twin).NodeStageVolume(harness.Context(t), stage)
	harness.Must(t, err)
	wantFenced(t, first.Volume, first.client)
	wantNoWrite(t, first.pod)
	lockHolder(t, first.Volume, lab.ClientHost)

	_, err = env.NodeService(twin).NodeUnstageVolume(harness.Context(t),
		&csi.NodeUnstageVolumeRequest{VolumeId: first.ID(), StagingTargetPath: stage.GetStagingTargetPath()})
	harness.Must(t, errors.Join(err, env.StopDriver(harness.Context(t), twin)))
	env.Break(t, lab.Restart, node)
	harness.Must(t, env.AwaitReady(harness.Context(t), node))
	first.Attach(node).Want(0, first.data)
}
