// Package fencing tests the one-writer promises on a real Ceph, with real mounts and real data.
//
// The tests share one lab and run side by side, so that their long waits overlap. Those that break a node borrow one
// of their own, and those that break a controller start one.
package fencing

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

const (
	// No test breaks these two nodes. They are in zones a and b.
	steadyA, steadyB = "node-1", "node-3"
	// takeoverAfter is that of an impatient controller. The lab's own never take a volume over.
	takeoverAfter = 6 * time.Second
)

var (
	env *harness.Env
	// spareNodes holds the nodes that a test may borrow and break.
	spareNodes = make(chan string, 8)
	// turns bounds the tests that are at work on the steady nodes alone.
	turns = make(chan struct{}, 3)
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so spareNodes and turns bound them, and not the number of cores.
	flag.Parse()
	if err := flag.Set("test.parallel", "100"); err != nil {
		panic(err)
	}
	os.Exit(harness.Main(m, &env, func(options *lab.Options) {
		options.Nodes, options.Controllers, options.TakeoverAfter = 6, 2, time.Hour
		// The blocklist alone must stop a writer. A node that ended its own fenced mappings would hide it if it did not.
		options.Without = []string{"teardown"}
		if options.Mounter == lab.KRBD || options.Guests {
			options.Nodes = 4 // an emulated guest is dear to boot
		}
		for n := 1; n <= options.Nodes; n++ {
			if node := lab.NodeName(n); node != steadyA && node != steadyB {
				spareNodes <- node
			}
		}
	}))
}

// takeTurn runs the test beside the others.
func takeTurn(t *testing.T) {
	t.Parallel()
	turns <- struct{}{}
	t.Cleanup(func() { <-turns })
}

// borrowNode runs the test beside the others, with a node that it must leave in working order.
func borrowNode(t *testing.T) string {
	t.Parallel()
	return lend(t, <-spareNodes)
}

// borrowNodeFirst is borrowNode for the tests that wait longest, so that they wait while the others work.
func borrowNodeFirst(t *testing.T) string {
	select {
	case node := <-spareNodes:
		t.Parallel()
		return lend(t, node)
	default:
		return borrowNode(t)
	}
}

func lend(t *testing.T, node string) string {
	t.Logf("borrowed %s at %s", node, time.Now().Format(time.TimeOnly))
	t.Cleanup(func() {
		defer func() { spareNodes <- node }()
		if t.Failed() {
			for _, step := range []lab.FaultKind{lab.Kill, lab.Heal, lab.Restart} {
				env.Break(t, step, node)
			}
		}
	})
	return node
}

// startController starts a controller for this test alone, and returns its name.
func startController(t *testing.T, driver lab.Driver) string {
	t.Helper()
	driver.Name = harness.Name("controller")
	// It would otherwise take up the fences that other tests' nodes ask for, and reach this test's failpoints in those.
	driver.Without = []string{"settling"}
	env.Extra(t, driver)
	return driver.Name
}

func startImpatientController(t *testing.T) string {
	t.Helper()
	return startController(t, lab.Driver{Args: []string{"--takeover-after=" + takeoverAfter.String()}})
}

// newKey makes a Ceph user that has all of the lab's pools.
func newKey(t *testing.T, monCaps string) lab.Key {
	t.Helper()
	key, err := env.NewKey(harness.Context(t), harness.Name("user"), monCaps, lab.OSDCaps(lab.Pools()...))
	harness.Must(t, err)
	return key
}

// The forms of a volume.
const block, ext4, xfs = "block", "ext4", "xfs"

func claimOf(form string, mode csi.VolumeCapability_AccessMode_Mode) harness.Claim {
	switch form {
	case block:
		return harness.Claim{Capability: harness.Block(mode), Size: 16 * harness.MiB}
	case xfs:
		return harness.Claim{Capability: harness.Filesystem(mode, xfs), Size: 320 * harness.MiB}
	}
	return harness.Claim{Capability: harness.Filesystem(mode, form)}
}

func create(t testing.TB, form string) *harness.Volume {
	t.Helper()
	if *inherited {
		return inherit(t, form)
	}
	return createBlank(t, form)
}

// createBlank is for a test that needs a volume with nothing on it.
func createBlank(t testing.TB, form string) *harness.Volume {
	t.Helper()
	return env.Create(t, claimOf(form, harness.RWO))
}

// inUse is a volume that a pod has, with data in slot 0.
type inUse struct {
	*harness.Volume
	pod  *harness.Pod
	data []byte
	// client is the address of the pod's mapping.
	client string
}

func use(t testing.TB, v *harness.Volume, node string) inUse {
	t.Helper()
	pod := v.Attach(node)
	return inUse{Volume: v, pod: pod, data: pod.Fill(0), client: lockHolder(t, v, node)}
}

// wantWorking checks that the pod still has its data and its mapping, and can write.
func (u inUse) wantWorking(t testing.TB) {
	t.Helper()
	u.pod.Want(0, u.data)
	u.pod.Want(1, u.pod.Fill(1))
	wantNotFenced(t, u.client)
	if holder := lockHolder(t, u.Volume, u.pod.Node.Name); holder != u.client {
		t.Fatalf("the lock has passed from %s to %s", u.client, holder)
	}
}

// moveTo gives the volume to a node, and checks that the earlier pod is fenced and that its data is there.
func (u inUse) moveTo(t testing.TB, node string) inUse {
	t.Helper()
	pod := u.Attach(node)
	wantFenced(t, u.Volume, u.client)
	wantNoWrite(t, u.pod)
	pod.Want(0, u.data)
	return inUse{Volume: u.Volume, pod: pod, data: pod.Fill(0), client: lockHolder(t, u.Volume, node)}
}

func wantNoWrite(t testing.TB, pod *harness.Pod) {
	t.Helper()
	wantIOError(t, pod.Write(0, harness.Random(pageSize)))
}

// wantInUse checks for the refusal that names a holder and the way out.
func wantInUse(t testing.TB, err error, v *harness.Volume, node string, more ...string) {
	t.Helper()
	harness.WantCode(t, err, codes.FailedPrecondition, append(more,
		fmt.Sprintf("volume %s is still being used by node %q", v.Image(), node),
		"palisade release "+v.GetVolumeContext()["imageName"])...)
}

// inBackground makes a call that the test does not wait for yet.
func inBackground(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return done
}

// awaitHealth waits until a controller reports that about the volume.
func awaitHealth(t *testing.T, v *harness.Volume, phrase string) {
	t.Helper()
	harness.Eventually(t, "the volume's health to say "+phrase, func() error {
		health, err := env.ControllerAt(v.Controller).ControllerGetVolumeHealth(harness.Context(t), &csi.ControllerGetVolumeHealthRequest{VolumeId: v.ID()})
		if err == nil && !strings.Contains(health.String(), phrase) {
			err = errors.New("it is " + health.String())
		}
		return err
	})
}
