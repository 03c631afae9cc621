package selftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	instanceLabel  = "app.kubernetes.io/instance"
	componentLabel = "app.kubernetes.io/component"
	askTimeout     = 5 * time.Second
	maxReasonBytes = 2000
)

// awaitDriver waits for a controller and for every node plugin. The volume visits two nodes at most, and the
// scheduler would keep it off one whose plugin is broken.
func (t *test) awaitDriver(ctx context.Context) error {
	var unready []*corev1.Pod
	var nodes int
	err := await(ctx, func() error {
		self, err := t.pods.Get(ctx, t.Pod)
		if err != nil {
			return err
		}
		pods, err := t.pods.List(ctx)
		if err != nil {
			return err
		}
		t.self = self
		plugins, controllers := t.component(pods, "node"), t.component(pods, "controller")
		nodes = len(plugins)
		unready = slices.DeleteFunc(plugins, ready)
		if !slices.ContainsFunc(controllers, ready) {
			unready = append(unready, controllers...)
		}
		switch {
		case nodes == 0 || len(controllers) == 0:
			return fmt.Errorf(`it has %d node pods and %d controller pods: "kubectl -n %s events" says why`,
				nodes, len(controllers), t.Namespace)
		case len(unready) > 0:
			return fmt.Errorf("%d of its pods are not Ready", len(unready))
		}
		return nil
	})
	if err == nil {
		t.say("the controller is ready, and so is the plugin on every node (%d)", nodes)
		return nil
	}
	// A few examples are enough, and each may take askTimeout.
	for _, pod := range unready[:min(len(unready), 3)] {
		err = errors.Join(err, t.whyUnready(ctx, pod))
	}
	return err
}

// component returns the release's pods of one component.
func (t *test) component(pods []*corev1.Pod, name string) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		return pod.Labels[componentLabel] != name || pod.Labels[instanceLabel] != t.self.Labels[instanceLabel]
	})
}

func ready(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(condition corev1.PodCondition) bool {
		return condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue
	})
}

// whyUnready asks the pod's /readyz first, because the kubelet's Event leaves out the reason that it gives.
func (t *test) whyUnready(ctx context.Context, pod *corev1.Pod) error {
	if reason := askReadiness(ctx, pod); reason != "" {
		return fmt.Errorf("%s: %s", describe(pod), reason)
	}
	warnings, listErr := t.warnings(ctx, pod.Name)
	err := errors.Join(errors.New(describe(pod)), listErr, quote(warnings))
	// The kubelet's folder is the plugin's only hostPath that has a type, so this Event can mean no other.
	if hasEvent(warnings, "FailedMount", "hostPath type check failed") {
		return fmt.Errorf("%w\nthe Helm value node.kubeletDir must be the kubelet's --root-dir", err)
	}
	return err
}

// askReadiness returns why a pod's /readyz fails, or "" if it does not say.
func askReadiness(ctx context.Context, pod *corev1.Pod) string {
	ports := pod.Spec.Containers[0].Ports
	if pod.Status.PodIP == "" || len(ports) == 0 {
		return ""
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), askTimeout)
	defer cancel()
	address := net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(int(ports[0].ContainerPort)))
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/readyz", nil)
	if err != nil {
		return ""
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return ""
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode == http.StatusOK {
		return ""
	}
	reason, _ := io.ReadAll(io.LimitReader(response.Body, maxReasonBytes))
	return strings.TrimSpace(string(reason))
}

// describe says where a pod is, and what its status gives as the reason.
func describe(pod *corev1.Pod) string {
	text := fmt.Sprintf("pod %s is %s", pod.Name, pod.Status.Phase)
	if pod.Spec.NodeName != "" {
		text += " on node " + pod.Spec.NodeName
	}
	reasons := []string{pod.Status.Message, schedulerRefusal(pod)}
	for _, container := range pod.Status.ContainerStatuses {
		if waiting := container.State.Waiting; waiting != nil {
			reasons = append(reasons, waiting.Reason+" "+waiting.Message)
		}
		if ended := container.State.Terminated; ended != nil {
			reasons = append(reasons, ended.Reason+" "+ended.Message)
		}
	}
	for _, reason := range reasons {
		reason = strings.TrimSpace(reason)
		if reason != "" {
			text += ": " + reason
		}
	}
	return text
}

func schedulerRefusal(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Reason == corev1.PodReasonUnschedulable {
			return condition.Message
		}
	}
	return ""
}

// pvcRefused reports whether the driver has refused the class's parameters. Waiting would not help then.
func (t *test) pvcRefused(ctx context.Context) bool {
	warnings, _ := t.warnings(ctx, "") // The next poll asks again.
	return hasEvent(warnings, "ProvisioningFailed", "code = InvalidArgument")
}

// warnings returns this run's Warning Events about a pod and about the PVC.
func (t *test) warnings(ctx context.Context, pod string) ([]*corev1.Event, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), askTimeout)
	defer cancel()
	events, err := t.Client.Events.In(t.Namespace).List(ctx)
	return slices.DeleteFunc(events, func(event *corev1.Event) bool {
		about := event.InvolvedObject
		ours := about.Name == pod || about.Kind == "PersistentVolumeClaim" && about.Name == t.Pod
		// The test's objects have the same names in every run.
		earlierRun := strings.HasPrefix(about.Name, t.Pod) && event.CreationTimestamp.Before(&t.self.CreationTimestamp)
		return !ours || earlierRun || event.Type != corev1.EventTypeWarning
	}), err
}

// hasEvent reports whether an Event has that reason, and that text in its message.
func hasEvent(events []*corev1.Event, reason, text string) bool {
	return slices.ContainsFunc(events, func(event *corev1.Event) bool {
		return event.Reason == reason && strings.Contains(event.Message, text)
	})
}

// quote returns Events as the lines of an error, because "kubectl describe" cannot show them after the cleanup.
func quote(events []*corev1.Event) error {
	var lines []error
	for _, event := range events {
		about := event.InvolvedObject
		lines = append(lines, fmt.Errorf("  %s %s: %s: %s", about.Kind, about.Name, event.Reason, event.Message))
	}
	return errors.Join(lines...)
}
