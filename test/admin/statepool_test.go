package admin_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// site is a RADOS namespace, in which a test's drivers have state pools that no other test sees.
type site struct {
	t           *testing.T
	clusterFile string
}

func newSite(t *testing.T) site {
	t.Helper()
	const form = `[{"clusterID":"lab","monitors":["10.0.0.1"],"rbd":{"radosNamespace":%q}}]`
	return site{t, "--cluster-file=" + readableByAll(t, fmt.Sprintf(form, harness.Name("site")))}
}

// start starts a driver, or starts it anew, with that state pool.
func (s site) start(driver lab.Driver, statePool string) {
	s.t.Helper()
	driver.Args = []string{s.clusterFile, "--state-pool=" + statePool, "--http-address="}
	harness.Must(s.t, env.StopDriver(harness.Context(s.t), driver.Name))
	harness.Must(s.t, env.StartDriver(harness.Context(s.t), driver))
	harness.Must(s.t, env.AwaitReady(harness.Context(s.t), driver.Name))
	env.Conn(driver.Name).ResetConnectBackoff()
}

// add starts a driver for the length of the test.
func (s site) add(kind, statePool string) lab.Driver {
	s.t.Helper()
	driver := lab.Driver{Name: harness.Name(kind), Node: kind == "node"}
	driver.Args = []string{s.clusterFile, "--state-pool=" + statePool, "--http-address="}
	env.Extra(s.t, driver)
	return driver
}

func (s site) palisade(statePool string, args ...string) result {
	s.t.Helper()
	return palisade(s.t, append(args, s.clusterFile, "--state-pool="+statePool)...)
}

func (s site) create(controller lab.Driver) *harness.Volume {
	s.t.Helper()
	return env.Create(s.t, harness.Claim{Controller: controller.Name, Capability: harness.Block(harness.RWO)})
}

// unmark leaves a volume as the first release stored it.
func unmark(v *harness.Volume) { v.OnRecordObject("rmomapkey", "state-pool") }

func via(v *harness.Volume, controller lab.Driver) *harness.Volume {
	other := *v
	other.Controller = controller.Name
	return &other
}

func wantOtherStatePool(t *testing.T, err error, theirs, ours string) {
	t.Helper()
	harness.WantCode(t, err, codes.FailedPrecondition,
		"in pool "+theirs+"/", "state pool is "+ours+"/", "ceph.statePool")
}

func TestASecondStatePoolIsRefusedUntilTheStateIsMoved(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	controller, node := s.add("controller", "rbd-a"), s.add("node", "rbd-a")
	inUse, old, fenced := s.create(controller), s.create(controller), s.create(controller)
	unmark(old)
	pod := inUse.Attach(node.Name)
	fenced.Attach(node.Name)
	fencedClient := clientOn(fenced, node.Name)
	s.palisade("rbd-a", "release", fenced.ID(), "--yes").want(0)

	s.start(controller, "rbd-b")
	s.palisade("rbd-b", "status").want(0, "another state pool, rbd-a")
	for _, v := range []*harness.Volume{inUse, old} {
		_, snapshotErr := v.Snapshot(harness.Name("snapshot"))
		clone := harness.Claim{Controller: controller.Name, Capability: v.Capability, FromVolume: v.ID()}
		_, cloneErr := env.TryCreate(t, clone)
		for _, err := range []error{
			v.Publish(node.Name), v.Unpublish(node.Name), v.Expand(128 * harness.MiB), v.Delete(), snapshotErr, cloneErr,
		} {
			wantOtherStatePool(t, err, "rbd-a", "rbd-b")
		}
	}
	s.palisade("rbd-b", "status").want(0, imageName(inUse), imageName(old), "OtherStatePool", "ceph.statePool")
	s.palisade("rbd-b", "doctor").want(unwell, "in pool rbd-a/", "ceph.statePool")
	s.palisade("rbd-b", "release", inUse.ID(), "--yes").want(refused, "ceph.statePool")
	s.palisade("rbd-b", "move-state", "--from=rbd-b").want(badUsage, "the state pool itself")
	s.palisade("rbd-b", "move-state", "--from=rbd-a", "--yes").want(refused, "still sends its heartbeats")

	s.start(node, "rbd-b")
	wantOtherStatePool(t, inUse.Stage(node.Name), "rbd-a", "rbd-b")
	// An added node has no agent for a pod's I/O, and a guest's would not see its mounts.
	data := strings.Repeat("data", 1024)
	env.Run(t, "dd", "if="+writeFile(t, t.TempDir(), "data", data), "of="+pod.Path, "bs=4096", "oflag=direct", "conv=nocreat,fsync")
	harness.Eventually(t, "the doctor to see that the node has moved", func() error {
		if !strings.Contains(s.palisade("rbd-b", "doctor").stdout, "the state pool has changed from rbd-a") {
			return fmt.Errorf("it does not say so")
		}
		return nil
	})

	s.palisade("rbd-b", "move-state", "--from=rbd-a", "--yes").want(0, "Done.")
	s.palisade("rbd-b", "doctor").want(0, "ledger's 1 fence").wantNo("rbd-a")
	s.palisade("rbd-b", "fences").want(0, fencedClient)
	s.palisade("rbd-a", "status").want(badUsage, "which is in rbd-b")
	status := report[admin.Status](t, "status", s.clusterFile, "--state-pool=rbd-b")
	if len(status.Volumes) != 3 || len(status.Problems) > 0 {
		t.Fatalf("after the move, the status is %+v", status)
	}
	harness.Must(t, inUse.Stage(node.Name))
	if got := env.Run(t, "dd", "if="+pod.Path, "bs=4096", "count=1", "iflag=direct", "status=none"); got != data {
		t.Fatalf("after the move, the pod reads %.20q", got)
	}
	harness.Must(t, old.Publish(node.Name))
	if mark := old.OnRecordObject("getomapval", "state-pool", "/dev/stdout"); !strings.Contains(mark, `"rbd-b"`) {
		t.Fatalf("after its first change, the old volume's mark is %q", mark)
	}
}

func TestTwoInstallationsShareAPool(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, second := s.add("controller", "rbd-a"), s.add("controller", "rbd-b")
	node := s.add("node", "rbd-b")
	mine, theirs, attached := s.create(first), s.create(second), s.create(second)
	unmark(mine)
	unmark(theirs)
	harness.Must(t, mine.Expand(128*harness.MiB))
	harness.Must(t, theirs.Publish(node.Name))
	s.palisade("rbd-a", "doctor").want(0).wantNo("statePool")
	s.palisade("rbd-b", "status").want(0, imageName(theirs)).wantNo(imageName(mine)).wantNo("Problems")

	// The first release let a driver attach a volume that only another state pool lists. That one keeps it.
	harness.Must(t, attached.Publish(node.Name))
	unmark(attached)
	where, _ := attached.RecordObject()
	namespace := where[len(where)-1]
	env.Run(t, "rados", "-p", "rbd-b", "-N", namespace, "rmomapkey", "palisade.volumes", attached.ID())
	env.Run(t, "rados", "-p", "rbd-a", "-N", namespace, "setomapval", "palisade.volumes", attached.ID(), "{}")
	harness.Must(t, attached.Unpublish(node.Name))
	wantOtherStatePool(t, via(attached, first).Delete(), "rbd-b", "rbd-a")

	s.palisade("rbd-a", "move-state", "--from=rbd-b", theirs.ID(), "--yes").want(refused, "is attached")
	wantOtherStatePool(t, via(mine, second).Publish(node.Name), "rbd-a", "rbd-b")
	for range 2 {
		s.palisade("rbd-b", "move-state", "--from=rbd-a", mine.ID(), "--yes").want(0, "Done.")
	}
	wantOtherStatePool(t, mine.Delete(), "rbd-b", "rbd-a")
	mine.Controller = second.Name
	harness.Must(t, mine.Publish(node.Name))
	listed, err := env.ControllerAt(second.Name).ListVolumes(harness.Context(t), &csi.ListVolumesRequest{})
	if err != nil || !strings.Contains(listed.String(), mine.ID()) {
		t.Fatalf("the moved volume is not in %v (%v)", listed, err)
	}
}

// The first release let two installations attach one volume. Both must be able to detach it.
func TestAVolumeThatTwoInstallationsHaveAttachedCanBeDetached(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, second := s.add("controller", "rbd-a"), s.add("controller", "rbd-b")
	firstNode, secondNode := s.add("node", "rbd-a"), s.add("node", "rbd-b")
	v := env.Create(t, harness.Claim{Controller: first.Name, Capability: harness.Block(harness.RWX)})
	harness.Must(t, v.Publish(firstNode.Name))
	unmark(v)
	where, _ := v.RecordObject()
	env.Run(t, "rados", "-p", "rbd-b", "-N", where[len(where)-1], "setomapval", "palisade.volumes", v.ID(), "{}")
	harness.Must(t, via(v, second).Publish(secondNode.Name))

	harness.Must(t, v.Expand(128*harness.MiB))
	harness.Must(t, via(v, second).Unpublish(secondNode.Name))
	harness.Must(t, v.Unpublish(firstNode.Name))
	wantOtherStatePool(t, via(v, second).Publish(secondNode.Name), "rbd-a", "rbd-b")
}
