package failover

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	// AfterAnnotation replaces Observation.After for a pod, a PVC, a namespace or a node. The nearest wins.
	AfterAnnotation = "palisade.rbd.csi/failover-after"

	// defaultToleration is what Kubernetes gives each pod that asks for nothing.
	defaultToleration = 300 * time.Second
	forever           = time.Duration(math.MaxInt64 / 2)
)

// A timeout is the shortest silence that can move a group, and who asked for it.
type timeout struct {
	after  time.Duration
	source string
}

func longer(a, b timeout) timeout {
	if b.after > a.after {
		return b
	}
	return a
}

// annotatedTimeout returns the longest timeout that applies to any of the group's pods, and Events about bad values.
func (x *index) annotatedTimeout(node Node, group Group) (longest timeout, warnings []kube.Event) {
	if group.abandoned() {
		return timeout{after: x.After}, nil
	}
	for _, pod := range group.remaining() {
		nearest := x.nearestAnnotated(node, pod)
		if len(nearest) == 0 {
			longest = longer(longest, timeout{after: x.After})
		}
		for _, object := range nearest {
			value := object.GetAnnotations()[AfterAnnotation]
			after, problem := parseAfter(value, x.After)
			source := fmt.Sprintf("%s asks for %s with %s", describe(object), after, AfterAnnotation)
			longest = longer(longest, timeout{after, source})
			if problem != "" {
				warnings = append(warnings, kube.Event{
					About: kube.Refer(object, kube.Object(pod)), Warning: true, Reason: "BadAnnotation",
					Message: fmt.Sprintf("%s of %s is %.64q, %s: failover waits %s",
						AfterAnnotation, describe(object), value, problem, after),
				})
			}
		}
	}
	return longest, warnings
}

// nearestAnnotated returns the pod, or else its PVCs, its namespace or its node: the first that have the annotation.
func (x *index) nearestAnnotated(node Node, pod *corev1.Pod) []kube.Object {
	for _, level := range x.scopesOf(node, pod) {
		level = slices.DeleteFunc(level, func(object kube.Object) bool {
			_, annotated := object.GetAnnotations()[AfterAnnotation]
			return !annotated
		})
		if len(level) > 0 {
			return level
		}
	}
	return nil
}

// scopesOf returns the objects whose annotations apply to a pod, nearest first.
func (x *index) scopesOf(node Node, pod *corev1.Pod) [][]kube.Object {
	var pvcs, namespace []kube.Object
	for _, v := range x.volumesOf(pod) {
		pvcs = append(pvcs, v.PVC)
	}
	if found := x.namespaces[pod.Namespace]; found != nil {
		namespace = append(namespace, found)
	}
	return [][]kube.Object{{pod}, pvcs, namespace, {node.Node}}
}

// parseAfter reads a duration, or a number of seconds. Where it does not return what was written, it says why.
func parseAfter(value string, fallback time.Duration) (after time.Duration, problem string) {
	value = strings.ToLower(strings.Join(strings.Fields(value), ""))
	if _, err := strconv.ParseFloat(value, 64); err == nil {
		value += "s"
	}
	after, err := time.ParseDuration(value)
	switch {
	case err != nil || after <= 0:
		return fallback, "which is not a duration such as 30s or 5m"
	case after < ShortestSilence:
		return ShortestSilence, "which is less than two heartbeats"
	default:
		return min(after, forever), ""
	}
}

// tolerationOf returns the longest that any of the pods has asked to stay on a failed node, or nothing.
func tolerationOf(pods []*corev1.Pod) (longest timeout) {
	for _, pod := range pods {
		for _, key := range []string{corev1.TaintNodeUnreachable, corev1.TaintNodeNotReady} {
			stay := tolerates(pod, key)
			if stay <= defaultToleration || pod.DeletionTimestamp != nil {
				continue
			}
			length := "for " + stay.String()
			if stay == forever {
				length = "without a limit"
			}
			longest = longer(longest, timeout{stay, fmt.Sprintf("%s tolerates %s %s", describe(pod), key, length)})
		}
	}
	return longest
}

// tolerates goes by the first toleration that matches, as Kubernetes does.
func tolerates(pod *corev1.Pod, key string) time.Duration {
	taint := &corev1.Taint{Key: key, Effect: corev1.TaintEffectNoExecute}
	for _, toleration := range pod.Spec.Tolerations {
		if !toleration.ToleratesTaint(klog.Logger{}, taint, false) {
			continue
		}
		if seconds := toleration.TolerationSeconds; seconds != nil && *seconds < int64(forever/time.Second) {
			return time.Duration(max(*seconds, 0)) * time.Second
		}
		return forever
	}
	return 0
}

func describe(object kube.Object) string {
	switch object := object.(type) {
	case *corev1.Pod:
		return "pod " + podName(object)
	case *corev1.PersistentVolumeClaim:
		return "claim " + object.Name
	case *corev1.Namespace:
		return "namespace " + object.Name
	}
	return "the node"
}
