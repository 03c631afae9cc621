package fencing

import (
	"fmt"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// crashPoint is a step of staging or unstaging, and the volume to take there.
type crashPoint struct {
	name, form string
	// blank volumes have no filesystem yet. The others hold data.
	blank bool
	// telling points leave something in Ceph that a power loss makes harder to clear.
	telling bool
}

// The points are listed from last to first, so that each call stops at its own and meets none that is armed already.
var crashPoints = []crashPoint{
	{name: "unstage.unmapped", form: block},
	{name: "unstage.unmounted", form: ext4, telling: true},
	{name: "stage.mounted", form: ext4, telling: true},
	{name: "stage.used", form: ext4, blank: true},
	{name: "stage.formatted", form: ext4, blank: true, telling: true},
	{name: "stage.formatting", form: ext4, blank: true, telling: true},
	{name: "stage.mapped", form: block},
	{name: "stage.served", form: block},
	{name: "stage.registered", form: block, telling: true},
	{name: "stage.client", form: block, telling: true},
	{name: "stage.begun", form: block},
	{name: "stage.retired", form: block},
}

// interrupted is a volume whose call a crash ended.
type interrupted struct {
	crashPoint
	*harness.Volume
	// move says that the volume goes on to another node, and is not tried again on its own.
	move bool
	data []byte
	// client is the one that the record had at the crash, if any.
	client string
	call   <-chan error
}

func TestPluginKilledBetweenAnyTwoSteps(t *testing.T) { crashAtEachPoint(t, borrowNode(t), false) }

func TestPowerLostBetweenTwoSteps(t *testing.T) { crashAtEachPoint(t, borrowNode(t), true) }

// crashAtEachPoint has two volumes wait at each failpoint, so that one crash ends a call at every one of them.
func crashAtEachPoint(t *testing.T, node string, powerLost bool) {
	var volumes []*interrupted
	for _, point := range crashPoints {
		if point.telling || !powerLost {
			volumes = append(volumes, prepareCrash(t, node, point, false), prepareCrash(t, node, point, true))
		}
	}
	prepareRetirements(t, node, volumes)
	var disarm []func()
	for _, v := range volumes {
		disarm = append(disarm, v.park(t, node))
	}

	if powerLost {
		env.Break(t, lab.Kill, node)
	} else {
		harness.Must(t, env.StopDriver(harness.Context(t), node))
	}
	for i, v := range volumes {
		disarm[i]()
		if <-v.call == nil {
			t.Fatalf("the call that waited at %s succeeded", v.name)
		}
	}
	// These move while the node is down, so with no help from it.
	for _, v := range volumes {
		if v.move {
			t.Run(v.name+", then moved", func(t *testing.T) { v.moveAway(t, node) })
		}
	}
	env.Break(t, lab.Restart, node)
	for _, v := range volumes {
		if v.move {
			t.Run(v.name+", then cleared away", func(t *testing.T) { v.clearAway(t, node) })
		} else {
			t.Run(v.name+", then retried", func(t *testing.T) { v.retry(t, node) })
		}
	}
}

// prepareCrash takes a volume to just before the call that is to be interrupted.
func prepareCrash(t *testing.T, node string, point crashPoint, move bool) *interrupted {
	t.Helper()
	claim := claimOf(point.form, harness.RWO)
	if point.name == "stage.served" { // only the fuse path has this step
		claim.Parameters = map[string]string{"mounter": lab.Fuse}
	}
	v := &interrupted{crashPoint: point, Volume: env.Create(t, claim), move: move}
	switch {
	case point.blank:
	case point.name == "stage.retired" || strings.HasPrefix(point.name, "unstage."):
		pod := v.Attach(node)
		v.data = pod.Fill(0)
		harness.Must(t, v.NodeUnpublish(node, pod.Name))
	case point.form == block:
		v.data = harness.Random(pageSize)
		writeImage(t, v.Volume, 0, v.data)
	default:
		pod := v.Attach(node)
		v.data = pod.Fill(0)
		pod.Detach()
	}
	harness.Must(t, v.Publish(node))
	return v
}

// prepareRetirements leaves the next staging an earlier client to retire: one that did not close cleanly.
func prepareRetirements(t *testing.T, node string, volumes []*interrupted) {
	t.Helper()
	for _, v := range volumes {
		if v.name == "stage.retired" {
			blockForAnHour(t, lockHolder(t, v.Volume, node))
			harness.Must(t, v.Unstage(node))
		}
	}
}

// park starts the call, and returns once it waits at its failpoint.
func (v *interrupted) park(t *testing.T, node string) (disarm func()) {
	t.Helper()
	call := v.Stage
	if strings.HasPrefix(v.name, "unstage.") {
		call = v.Unstage
	}
	v.client = recordedClient(t, v.Volume, node)
	reached, disarm := env.PauseAt(t, node, v.name)
	v.call = inBackground(func() error { return call(node) })
	reached()
	if client := recordedClient(t, v.Volume, node); client != "" {
		v.client = client
	}
	return disarm
}

// attach checks that a node gets the volume at the first try, alone and with its data.
func (v *interrupted) attach(t *testing.T, node string) *harness.Pod {
	t.Helper()
	pod := v.In(t).Attach(node)
	if v.data != nil {
		pod.Want(0, v.data)
	}
	v.data = pod.Fill(0)
	if holder := lockHolder(t, pod.Volume, node); holder != recordedClient(t, pod.Volume, node) || holder == v.client {
		t.Fatalf("the lock is %s's, want a new client that the record has: %s", holder, storedRecord(t, pod.Volume))
	}
	return pod
}

func (v *interrupted) moveAway(t *testing.T, node string) {
	harness.Must(t, v.In(t).Unpublish(node))
	v.attach(t, steadyA)
	if v.client != "" {
		wantFenced(t, v.In(t), v.client)
	}
}

// clearAway has the old node unstage, which must leave the new holder alone.
func (v *interrupted) clearAway(t *testing.T, node string) {
	volume := v.In(t)
	harness.Must(t, volume.Unstage(node))
	wantNothingLeft(t, volume, node)
	pod := volume.Pod(steadyA, "pod")
	pod.Want(0, v.data)
	pod.Want(1, pod.Fill(1))
	pod.Detach()
	wantNoLock(t, volume)
}

func (v *interrupted) retry(t *testing.T, node string) {
	volume := v.In(t)
	if strings.HasPrefix(v.name, "unstage.") {
		harness.Must(t, volume.Unstage(node))
		wantNothingLeft(t, volume, node)
	}
	pod := v.attach(t, node)
	pod.Want(0, v.data)
	pod.Detach()
	wantNoLock(t, volume)
	wantNothingLeft(t, volume, node)
	// Whatever the crash left in Ceph must not pass for a foreign client later.
	harness.Must(t, volume.Publish(steadyA))
}

// wantNothingLeft checks that a node has no mount and no mapping of the volume.
func wantNothingLeft(t *testing.T, v *harness.Volume, name string) {
	t.Helper()
	node, ctx := env.Node(name), harness.Context(t)
	mounts, err := node.ReadFile(ctx, "/proc/self/mountinfo")
	harness.Must(t, err)
	for line := range strings.Lines(string(mounts)) {
		if strings.Contains(line, v.StagingPath(name)) || strings.Contains(line, node.StateDir+"/") && strings.Contains(line, v.Image()) {
			t.Fatalf("%s still has the mount %s", name, line)
		}
	}
	if env.Options.Mounter != lab.KRBD {
		return
	}
	// A host's own kernel lists the mappings of all nodes, so they are told apart by address.
	for number := range 64 {
		device := fmt.Sprintf("/sys/bus/rbd/devices/%d/", number)
		if image, _ := node.ReadFile(ctx, device+"name"); strings.TrimSpace(string(image)) != v.GetVolumeContext()["imageName"] {
			continue
		}
		if client, _ := node.ReadFile(ctx, device+"client_addr"); onHost(string(client), name) {
			t.Fatalf("%s still has %s mapped as rbd%d", name, v.Image(), number)
		}
	}
}
