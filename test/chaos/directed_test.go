package chaos

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/test/harness"
)

const node1, node2 = "node-1", "node-2"

// Each race is run twice, by the pods and the checks of TestChaos: as the driver is, and with one safeguard out.
func TestEachSafeguardIsNeeded(t *testing.T) {
	env := startLab(t, cephSize{}, "teardown") // or a node might end the mapping before its late write
	env.Run(t, "ceph", "config", "set", "osd", "osd_client_watch_timeout", "10")
	for _, mutant := range []struct {
		safeguard string
		race      func(*testing.T, *run)
		want      []error
	}{
		{"blocklist", partitionedWriter, []error{errLateWrite, errLostWrite}},
		{"registration", stalledStaging, []error{errUnfenced}},
		{"epoch", stalledUnpublish, []error{errBystander}},
	} {
		verdict := func(t *testing.T) error {
			r := newRun(t, env)
			mutant.race(t, r)
			v := r.tenants[0]
			for _, p := range v.pods {
				p.stopped.fire()
			}
			v.awaitPods()
			return errors.Join(r.verdict(), v.checkPods())
		}
		t.Run("with "+mutant.safeguard, func(t *testing.T) { harness.Must(t, verdict(t)) })
		t.Run("without "+mutant.safeguard, func(t *testing.T) {
			harness.Must(t, leaveOut(env, true, mutant.safeguard))
			t.Cleanup(func() { harness.Must(t, leaveOut(env, false, mutant.safeguard)) })
			err := verdict(t)
			if !slices.ContainsFunc(mutant.want, func(want error) bool { return errors.Is(err, want) }) {
				t.Fatalf("the checks should find that %v, and found: %v", mutant.want[0], err)
			}
			t.Logf("found, as it should be: %v", err)
		})
	}
}

// start runs a pod and waits for its first write.
func (t *tenant) start(node string) *pod {
	t.publish(node)
	p := t.newPod(node)
	go p.live()
	t.await(p.settled.done, stuckAfter)
	return p
}

// partitionedWriter has a write in flight while the volume moves, and delivers it afterwards.
func partitionedWriter(t *testing.T, r *run) {
	v := r.addTenant(t, "", 0)
	old := v.newPod(node1)
	v.publish(node1)
	if !old.attach() {
		t.Fatal("the first pod did not start")
	}
	harness.Must(t, errors.Join(old.open(0), old.write(0)))
	r.Break(t, lab.Cut, node1)
	go func() {
		_ = old.write(slots) // the history has its outcome
		old.detach()
		old.gone.fire()
	}()
	v.evict(old)
	heir := v.start(node2)
	r.Break(t, lab.Heal, node1)
	r.await(old.gone.done, stuckAfter)
	for acks := r.acks.Load(); r.acks.Load() < acks+slots && !heir.failed.isFired() && r.ctx.Err() == nil; {
		r.sleep(writePause)
	}
}

// stalledStaging takes the volume from a node that has made its client and not yet registered it.
func stalledStaging(t *testing.T, r *run) {
	v := r.addTenant(t, volume.Ext4, 0)
	first := v.start(node1)
	first.stopped.fire()
	v.awaitPods()
	reached, resume := r.PauseAt(t, node1, "stage.client")
	p := v.newPod(node1)
	go p.live()
	reached()
	v.evict(p)
	resume()
	v.awaitPods()
}

// stalledUnpublish holds one Unpublish back while another does its job, and the node gets the volume again.
func stalledUnpublish(t *testing.T, r *run) {
	v := r.addTenant(t, "", 0)
	old := v.start(node1)
	old.doomed.fire()
	reached, resume := r.PauseAt(t, lab.Controller, "unpublish.read")
	request, stalled := &csi.ControllerUnpublishVolumeRequest{VolumeId: v.id, NodeId: node1}, make(chan error)
	go func() {
		_, err := r.Controller().ControllerUnpublishVolume(context.Background(), request)
		stalled <- err
	}()
	reached()
	_, err := r.ControllerAt(lab.ControllerName(2)).ControllerUnpublishVolume(harness.Context(t), request)
	harness.Must(t, err)
	old.evicted.fire()
	v.awaitPods()
	heir := v.start(node1)
	resume()
	harness.Must(t, <-stalled)
	r.await(heir.failed.done, 5*time.Second)
}

func TestFullPoolStillDetachesFencesAndDeletes(t *testing.T) {
	r := newRun(t, startLab(t, cephSize{}))
	idle, busy := r.addTenant(t, "", 0), r.addTenant(t, "", 0)
	r.addTenant(t, "", 0) // never used
	resting := idle.newPod(node1)
	idle.publish(node1)
	if !resting.attach() {
		t.Fatal("the idle pod did not start")
	}
	writer := busy.start(node2)
	harness.Must(t, r.fill(true)(harness.Context(t)))

	// One call each: none may need a second try, let alone space.
	unpublish := func(v *tenant) {
		_, err := r.Controller().ControllerUnpublishVolume(harness.Context(t), &csi.ControllerUnpublishVolumeRequest{VolumeId: v.id})
		harness.Must(t, err)
	}
	writer.doomed.fire()
	unpublish(busy)
	writer.evicted.fire()
	if blocklist, err := r.admin.blocklist(); err != nil || blocklist[writer.address] == "" {
		t.Fatalf("client %s is not in the blocklist %v: %v", writer.address, blocklist, err)
	}
	if r.Lab.Options.Mounter == lab.Fuse { // the kernel holds back its own unlock while the pool is full
		resting.detach()
	}
	unpublish(idle)
	for _, v := range r.tenants {
		harness.Must(t, v.deleteCall(harness.Context(t)))
	}
	harness.Eventually(t, "the space to be freed", func() error {
		objects, err := r.admin.objects()
		for _, v := range r.tenants {
			if slices.Contains(objects, "rbd_header."+v.imageID) {
				return fmt.Errorf("%s is still there: %v", v.name, objects)
			}
		}
		return err
	})
	if full, err := r.admin.isFull(); err != nil || !full {
		t.Fatalf("the pool did not stay full: %v", err)
	}

	harness.Must(t, r.fill(false)(harness.Context(t)))
	resting.detach()
	busy.awaitPods()
	r.insist(" audit", "look for leaks", r.findLeaks)
	harness.Must(t, r.verdict())
}
