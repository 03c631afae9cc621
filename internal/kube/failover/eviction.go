package failover

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	// firstEvictionAfter gives every replica the time to see a dead volume, so that all back off alike.
	firstEvictionAfter = 2 * time.Second
	// A volume that dies again waits shortestBackoff, and twice as long each further time.
	shortestBackoff, longestBackoff = 30 * time.Second, 8 * time.Minute
	// forgetDeathsAfter is how long a volume must have lived for its backoff to start over.
	forgetDeathsAfter = 30 * time.Minute
)

// Eviction deletes a pod whose volume has died on a healthy node. Its kubelet stops it, so nothing needs a fence first.
type Eviction struct {
	Pod    *corev1.Pod
	About  []corev1.ObjectReference
	Reason string
}

// deadFor reports whether the pod's target is dead. The kubelet puts the pod's UID in each target's path.
func (s VolumeState) deadFor(pod *corev1.Pod) bool {
	return slices.ContainsFunc(s.Dead.Paths, func(path string) bool {
		return slices.Contains(strings.Split(path, "/"), string(pod.UID))
	})
}

func backoff(deaths int) time.Duration {
	if deaths < 2 {
		return firstEvictionAfter
	}
	return min(shortestBackoff<<min(deaths-2, 10), longestBackoff)
}

func (p *Plan) evictDead(x *index, node Node, group Group) {
	for _, pod := range group.Pods {
		i := slices.IndexFunc(group.Volumes, func(v Volume) bool { return node.Volumes[v.Handle].deadFor(pod) })
		if i < 0 || terminating(pod) {
			continue
		}
		v := group.Volumes[i]
		state := node.Volumes[v.Handle]
		if state.DeadFor < firstEvictionAfter {
			continue
		}
		about := Group{Pods: []*corev1.Pod{pod}, Volumes: []Volume{v}}.about(node.Node)
		reason := fmt.Sprintf("volume %s has died for pod %s on node %q (%s)",
			v, podName(pod), node.Name, state.Dead.Cause)
		why := cmp.Or(x.whyUnable(), x.mustStay(node, pod), x.writesForeignDisk(pod))
		if wait := backoff(state.Deaths); why == "" && state.DeadFor < wait {
			why = fmt.Sprintf("the volume has died %d times of late, so the eviction waits %s", state.Deaths, wait)
		}
		if why == "" {
			p.Evictions = append(p.Evictions, Eviction{Pod: pod, About: about, Reason: reason})
		} else {
			p.Events = append(p.Events, kube.Event{
				About: about, Warning: true, Reason: "EvictionHeld",
				Message: fmt.Sprintf("%s, but the pod stays because %s: %s", reason, why, x.wayToRestart(pod)),
			})
		}
	}
}
