package fencing

import (
	"context"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// deadline is that of a call which is expected to get no answer from Ceph.
const deadline = 5 * time.Second

type calls map[string]func(context.Context) error

func errorOf[T any](_ T, err error) error { return err }

// wantUnavailable makes each call, and then its retry, and wants a cause before the deadline.
func (c calls) wantUnavailable(t *testing.T, cause ...string) {
	t.Helper()
	for _, attempt := range []string{"first try", "retry"} {
		results := map[string]<-chan error{}
		for name, call := range c {
			ctx := harness.Within(t, deadline)
			results[name] = inBackground(func() error { return call(ctx) })
		}
		for _, name := range slices.Sorted(maps.Keys(c)) {
			t.Run(name+", "+attempt, func(t *testing.T) { harness.WantCode(t, <-results[name], codes.Unavailable, cause...) })
		}
	}
}

func publishCall(v *harness.Volume, node string) func(context.Context) error {
	return func(ctx context.Context) error {
		return errorOf(env.ControllerAt(v.Controller).ControllerPublishVolume(ctx,
			&csi.ControllerPublishVolumeRequest{VolumeId: v.ID(), NodeId: node, VolumeCapability: v.Capability}))
	}
}

// This test stops Ceph for everybody, so it runs alone.
func TestNoTakeoverBecauseOfACephOutage(t *testing.T) {
	impatient := startImpatientController(t)
	// A mapping must wait for Ceph whatever the cluster's own settings say.
	// They are not set for every client, as the ceph program has hung on a change to its own.
	for _, user := range []string{lab.NodeUser, lab.ControllerUser} {
		env.Run(t, "ceph", "config", "set", "client."+user, "rados_osd_op_timeout", "3")
		defer env.Run(t, "ceph", "config", "rm", "client."+user, "rados_osd_op_timeout")
	}
	writing := use(t, create(t, block).Via(impatient), steadyA)
	w := startWriter(t, writing.pod)
	// A reader keeps no watch, so only its heartbeat speaks for it.
	read := create(t, block).Via(impatient)
	data := harness.Random(pageSize)
	writeImage(t, read, 0, data)
	reader := read.As(harness.Block(harness.ROX)).Attach(steadyA)

	osd, began := lab.OSDName(0), time.Now()
	env.Break(t, lab.Freeze, osd)
	defer env.Break(t, lab.Thaw, osd)
	calls{"publish of the writer's": publishCall(writing.Volume, steadyB), "publish of the reader's": publishCall(read, steadyB)}.
		wantUnavailable(t, "no answer from Ceph")
	// These two are answered as Ceph returns, when no heartbeat has been written for twice the limit.
	ofWriter, ofReader := inBackground(func() error { return writing.Publish(steadyB) }), inBackground(func() error { return read.Publish(steadyB) })
	time.Sleep(time.Until(began.Add(2 * takeoverAfter)))
	env.Break(t, lab.Thaw, osd)

	wantInUse(t, <-ofWriter, writing.Volume, steadyA)
	wantInUse(t, <-ofReader, read, steadyA)
	harness.Must(t, env.AwaitReady(harness.Context(t), impatient))
	wantInUse(t, read.Publish(steadyB), read, steadyA)
	w.stop(t)
	writing.wantWorking(t)
	reader.Want(0, data)
}

func TestControllerThatCannotReachCephSaysSo(t *testing.T) {
	t.Parallel()
	name := lab.ControllerName(2)
	controller := env.ControllerAt(name)
	held, free := use(t, create(t, block), steadyA), create(t, block)
	claim := claimOf(block, harness.RWO)
	claim.Name, claim.Controller = harness.Name("pvc"), name
	doomed := env.Create(t, harness.Claim{Controller: name})
	all := calls{
		"create":  func(ctx context.Context) error { return errorOf(controller.CreateVolume(ctx, claim.Request())) },
		"publish": publishCall(free.Via(name), steadyB),
		"unpublish": func(ctx context.Context) error {
			return errorOf(controller.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{VolumeId: held.ID(), NodeId: steadyA}))
		},
		"expand": func(ctx context.Context) error {
			return errorOf(controller.ControllerExpandVolume(ctx,
				&csi.ControllerExpandVolumeRequest{VolumeId: free.ID(), CapacityRange: &csi.CapacityRange{RequiredBytes: 32 * harness.MiB}}))
		},
		"delete": func(ctx context.Context) error {
			return errorOf(controller.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: doomed.ID()}))
		},
	}

	env.Break(t, lab.Cut, name)
	defer env.Break(t, lab.Heal, name)
	all.wantUnavailable(t, "no answer from Ceph", env.Monitors()[0])
	held.wantWorking(t)

	env.Break(t, lab.Heal, name)
	for what, call := range all {
		harness.Eventually(t, what+" to work again", func() error { return call(harness.Context(t)) })
	}
	held.moveTo(t, steadyB)
	use(t, env.Create(t, claim), steadyA).wantWorking(t)
}

func TestNodeThatCannotReachCephSaysSo(t *testing.T) {
	name := borrowNode(t)
	node := env.NodeService(name)
	staged, granted := use(t, create(t, block), name), create(t, ext4)
	harness.Must(t, granted.Publish(name))

	env.Break(t, lab.Cut, name)
	calls{
		"stage": func(ctx context.Context) error {
			return errorOf(node.NodeStageVolume(ctx,
				&csi.NodeStageVolumeRequest{VolumeId: granted.ID(), StagingTargetPath: granted.StagingPath(name), VolumeCapability: granted.Capability}))
		},
		"publish": func(ctx context.Context) error {
			return errorOf(node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
				VolumeId: staged.ID(), StagingTargetPath: staged.StagingPath(name), TargetPath: staged.TargetPath(name, "second"), VolumeCapability: staged.Capability,
			}))
		},
	}.wantUnavailable(t, "no answer from Ceph", env.Monitors()[0])

	env.Break(t, lab.Heal, name)
	harness.Eventually(t, "staging to work again", func() error { return granted.Stage(name) })
	use(t, granted, name).wantWorking(t)
	staged.wantWorking(t)
}
