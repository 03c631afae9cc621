package failover

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A simulation is the API server and Ceph of running controllers, on synctest's clock. It starts as a world does.
type simulation struct {
	t     *testing.T
	mutex sync.Mutex
	*world
	// The maps of times say since when a sign is missing, by node.
	kubeletDown, machineDown, heartbeatDown map[string]time.Time
	// slow holds the nodes whose API calls and the volumes whose Ceph calls never return.
	slow  map[string]bool
	taken map[placement]bool
	// watching holds the volumes whose watch outlives their node's heartbeat.
	watching map[string]bool
	dead     map[string]volume.DeadTargets
	counts   map[Outcome]int
	// calls has a line for each change that was made.
	calls []string
}

// simulate runs that many replicas, and the script once they have watched a calm minute.
func simulate(t *testing.T, replicas int, prepare func(*world), script func(*simulation)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		s := &simulation{
			t: t, world: newWorld(), slow: map[string]bool{}, taken: map[placement]bool{}, counts: map[Outcome]int{},
			kubeletDown: map[string]time.Time{}, machineDown: map[string]time.Time{}, heartbeatDown: map[string]time.Time{},
		}
		if prepare != nil {
			prepare(s.world)
		}
		for i := range replicas {
			New(Config{
				PluginLabels: map[string]string{"plugin": "yes"},
				Driver:       testDriver, Enabled: true, After: DefaultSilence, Cluster: s, Log: slog.New(slog.DiscardHandler),
				Count: func(outcome Outcome) { s.do(func() { s.counts[outcome]++ }) },
				Pod:   fmt.Sprint("ns/controller-", i), StepDown: func() { s.do(func() { s.note("stand down") }) },
			}).Start(t.Context(), s)
		}
		s.after(60)
		script(s)
	})
}

func (s *simulation) do(change func()) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	change()
}

func (s *simulation) note(format string, arguments ...any) {
	if call := fmt.Sprintf(format, arguments...); !slices.Contains(s.calls, call) {
		s.calls = append(s.calls, call)
	}
}

// after lets time pass, and expects exactly those changes in it.
func (s *simulation) after(elapsed int, want ...string) {
	s.t.Helper()
	if got := s.changesIn(elapsed); !slices.Equal(got, want) {
		s.t.Fatalf("in %d s:\ngot  %q\nwant %q", elapsed, got, want)
	}
}

func (s *simulation) changesIn(elapsed int) (calls []string) {
	time.Sleep(seconds(elapsed))
	synctest.Wait()
	s.do(func() { calls, s.calls = s.calls, nil })
	return calls
}

func (s *simulation) expectCounts(want map[Outcome]int) {
	s.t.Helper()
	s.do(func() {
		if !maps.Equal(s.counts, want) {
			s.t.Errorf("counted %v, want %v", s.counts, want)
		}
	})
}

func (s *simulation) powerOff(node string) {
	s.do(func() {
		s.kubeletDown[node], s.machineDown[node], s.heartbeatDown[node] = time.Now(), time.Now(), time.Now()
	})
}

func (s *simulation) powerOn(node string) {
	s.do(func() { delete(s.kubeletDown, node); delete(s.machineDown, node); delete(s.heartbeatDown, node) })
}

func silenceOf(down map[string]time.Time, node string) time.Duration {
	if since, isDown := down[node]; isDown {
		return time.Since(since)
	}
	return 0
}

// call makes a change under the lock, unless its subject is slow.
func (s *simulation) call(ctx context.Context, subject string, change func() error) (err error) {
	var slow bool
	if s.do(func() { slow = s.slow[subject] }); slow {
		<-ctx.Done()
		return ctx.Err()
	}
	s.do(func() { err = change() })
	return err
}

func (s *simulation) Objects() (objects Objects) {
	s.do(func() {
		objects = s.world.Objects
		objects.Pods, objects.Attachments = slices.Clone(s.Pods), slices.Clone(s.Attachments)
		for _, node := range s.Nodes {
			renewed := time.Now().Add(-silenceOf(s.kubeletDown, node.Name)).Truncate(10 * time.Second)
			lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: node.Name, ResourceVersion: renewed.String()}}
			objects.AllNodes, objects.Leases = append(objects.AllNodes, node.DeepCopy()), append(objects.Leases, lease)
		}
	})
	return objects
}

func (s *simulation) Machines(_ context.Context, nodes []*corev1.Node) map[string]Machine {
	machines := map[string]Machine{}
	s.do(func() {
		for _, node := range nodes {
			silent := silenceOf(s.machineDown, node.Name)
			machines[node.Name] = Machine{Answers: silent == 0, Silent: silent}
		}
	})
	return machines
}

func (s *simulation) Unchanged(ctx context.Context, observed Node) (unchanged bool, _ error) {
	err := s.call(ctx, observed.Name, func() error {
		unchanged = s.node(observed.Name).ResourceVersion == observed.ResourceVersion
		return nil
	})
	return unchanged, err
}

func (s *simulation) Record(kube.Event) {}

var errConflict = apierrors.NewConflict(corev1.Resource("objects"), "", errors.New("changed"))

func (s *simulation) setTaints(ctx context.Context, observed *corev1.Node, verb string, taints ...corev1.Taint) error {
	return s.call(ctx, observed.Name, func() error {
		node := s.node(observed.Name)
		if node.ResourceVersion != observed.ResourceVersion {
			return errConflict
		}
		node.Spec.Taints, node.ResourceVersion = taints, node.ResourceVersion+"+"
		s.note("%s %s", verb, node.Name)
		return nil
	})
}

func (s *simulation) AddTaint(ctx context.Context, node *corev1.Node, key string) error {
	return s.setTaints(ctx, node, "taint", corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule})
}

func (s *simulation) RemoveTaint(ctx context.Context, node *corev1.Node, _ string) error {
	return s.setTaints(ctx, node, "untaint")
}

func (s *simulation) ForgetVolumesInUse(ctx context.Context, name string, volumes []corev1.UniqueVolumeName) error {
	return s.call(ctx, name, func() error {
		status := &s.node(name).Status
		for _, v := range volumes {
			handle := strings.TrimPrefix(string(v), inUsePrefix(testDriver))
			if !s.taken[placement{name, handle}] {
				s.t.Errorf("%s was freed before its fence was confirmed", handle)
			}
			if i := slices.Index(status.VolumesInUse, v); i >= 0 {
				status.VolumesInUse = slices.Delete(status.VolumesInUse, i, i+1)
				s.note("free %s", handle)
			}
		}
		return nil
	})
}

// changePod replaces the pod with a changed copy, as controllers share the one that they saw.
func (s *simulation) changePod(ctx context.Context, observed *corev1.Pod, change func(*corev1.Pod) error) (pod *corev1.Pod, _ error) {
	err := s.call(ctx, observed.Spec.NodeName, func() error {
		i := slices.IndexFunc(s.Pods, func(p *corev1.Pod) bool { return p.UID == observed.UID })
		if i < 0 {
			return apierrors.NewNotFound(corev1.Resource("pods"), observed.Name)
		}
		pod = s.Pods[i].DeepCopy()
		if err := change(pod); err != nil {
			return err
		}
		pod.ResourceVersion += "+"
		if s.Pods[i] = pod; forceDeleted(pod) && len(pod.Finalizers) == 0 {
			s.Pods = slices.Delete(s.Pods, i, i+1)
		}
		return nil
	})
	return pod, err
}

func (s *simulation) DeletePod(ctx context.Context, observed *corev1.Pod, force bool) error {
	_, err := s.changePod(ctx, observed, func(pod *corev1.Pod) error {
		if pod.ResourceVersion != observed.ResourceVersion {
			return errConflict
		}
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), new(int64(30))
		if !force {
			s.note("evict %s", pod.Name)
			return nil
		}
		for _, source := range pod.Spec.Volumes {
			if !s.taken[placement{pod.Spec.NodeName, "h-" + source.Name}] {
				s.t.Errorf("pod %s was deleted before the fence of %s was confirmed", pod.Name, source.Name)
			}
		}
		*pod.DeletionGracePeriodSeconds = 0
		s.note("delete %s", pod.Name)
		return nil
	})
	return err
}

func (s *simulation) Disrupt(ctx context.Context, observed *corev1.Pod, disruption kube.Disruption) (*corev1.Pod, error) {
	return s.changePod(ctx, observed, func(pod *corev1.Pod) error {
		if !disruption.FailedAt.IsZero() {
			pod.Status.Phase = corev1.PodFailed
			s.note("fail %s", pod.Name)
		}
		return nil
	})
}

func (s *simulation) Works() (works bool) {
	s.do(func() { works = s.CephWorks })
	return works
}

func (s *simulation) Silence(node string) (silence time.Duration) {
	s.do(func() {
		if s.CephWorks {
			silence = silenceOf(s.heartbeatDown, node)
		}
	})
	return silence
}

func (s *simulation) Dead(string) (dead map[string]volume.DeadTargets) {
	s.do(func() { dead = s.dead })
	return dead
}

// Holding has a watch lapse 30 s after its node's heartbeat stopped.
func (s *simulation) Holding(ctx context.Context, handle, node string, withWatch bool) (holding record.Holding, _ error) {
	err := s.call(ctx, handle, func() error {
		taken := s.taken[placement{node, handle}]
		holding = record.Holding{Epoch: 1, Taken: taken, Fenced: taken}
		if withWatch && !taken && !strings.HasSuffix(handle, "read-only") && silenceOf(s.heartbeatDown, node) >= 30*time.Second {
			holding.Watch = record.WatchLapsed
		}
		if withWatch && s.watching[handle] {
			holding.Watch = record.WatchAlive
		}
		return nil
	})
	return holding, err
}

func (s *simulation) Release(ctx context.Context, handle, node, _ string) error {
	return s.call(ctx, handle, func() error {
		if at := (placement{node, handle}); !s.taken[at] {
			s.taken[at] = true
			s.note("fence %s", handle)
		}
		return nil
	})
}

func (s *simulation) Regrant(ctx context.Context, handle string, _ uint64) error {
	return s.call(ctx, handle, func() error {
		if at := (placement{"a", handle}); s.taken[at] {
			delete(s.taken, at)
			s.note("regrant %s", handle)
		}
		return nil
	})
}

func (s *simulation) Problem(context.Context, string) (string, error) { return "", nil }
