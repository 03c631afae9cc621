//go:build e2e

package e2e

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"text/template"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/kube/failover"
	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

const componentLabel = "app.kubernetes.io/component"

var templates = template.Must(template.ParseFiles("testdata/objects.yaml", "testdata/leaving.yaml"))

// An object fills in the template of its name.
type object interface{ template() string }

type claim struct {
	Name, Class, Attributes, Access, Source, Size string
	Block, Lasting                                bool
}

type pod struct {
	Name, Claim, Node, SubPath string
	Group                      int
	Block                      bool
}

// A pair is a pod that has the claims NAME-left and NAME-right.
type pair struct{ Name, Script string }

// A sharedDisk is a ReadWriteMany block volume that is not Palisade's, with its claim.
type sharedDisk struct{ Name, Device string }

func (sharedDisk) template() string { return "sharedDisk" }
func (pair) template() string       { return "pair" }
func (claim) template() string      { return "claim" }
func (pod) template() string        { return "pod" }
func (writer) template() string     { return "writer" }

func (s *suite) create(t *testing.T, objects ...object) {
	t.Helper()
	var manifest strings.Builder
	for _, o := range objects {
		manifest.WriteString("\n---\n")
		must(t, templates.ExecuteTemplate(&manifest, o.template(), o))
	}
	s.createManifest(t, manifest.String())
}

func (s *suite) createManifest(t *testing.T, manifest string) {
	t.Helper()
	_, err := s.Kubectl(manifest, "create", "--validate=false", "-f", "-")
	must(t, err)
}

// awaitKubectl repeats a command until it succeeds, and returns its output.
func (s *suite) awaitKubectl(t *testing.T, arguments ...string) (out string) {
	t.Helper()
	eventually(t, func() (err error) {
		out, err = s.Kubectl("", arguments...)
		return err
	})
	return out
}

// run creates a pod, and returns its node once it is ready.
func (s *suite) run(t *testing.T, p pod, others ...object) string {
	t.Helper()
	s.create(t, append(others, p)...)
	return s.awaitPod(t, "default", p.Name).Spec.NodeName
}

func (s *suite) awaitPod(t *testing.T, namespace, name string) (found *corev1.Pod) {
	t.Helper()
	eventually(t, func() (err error) {
		if found, err = s.api.Pods.In(namespace).Get(t.Context(), name); err == nil && !ready(found) {
			return fmt.Errorf("pod %s is %s and not ready", name, found.Status.Phase)
		}
		return err
	})
	return found
}

func ready(p *corev1.Pod) bool {
	return p.DeletionTimestamp == nil && slices.ContainsFunc(p.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (s *suite) pod(t *testing.T, name string) *corev1.Pod {
	t.Helper()
	found, err := s.api.Pods.In("default").Get(t.Context(), name)
	must(t, err)
	return found
}

func (s *suite) shell(t *testing.T, pod, script string) string {
	t.Helper()
	return s.kubectl(t, "exec", pod, "--", "sh", "-ec", script)
}

// awaitEvent waits for an Event on the object ("Pod/name") whose message has all the phrases, and returns that.
func (s *suite) awaitEvent(t *testing.T, object, reason string, phrases ...string) (message string) {
	t.Helper()
	eventually(t, func() error {
		events, err := s.api.Events.In("default").List(t.Context())
		if err != nil {
			return err
		}
		var seen []string
		for _, event := range events {
			if event.InvolvedObject.Kind+"/"+event.InvolvedObject.Name != object {
				continue
			}
			lacks := func(phrase string) bool { return !strings.Contains(event.Message, phrase) }
			if event.Reason == reason && !slices.ContainsFunc(phrases, lacks) {
				message = event.Message
				return nil
			}
			seen = append(seen, event.Reason+": "+event.Message)
		}
		return fmt.Errorf("%s has no Event %s with %q, only %q", object, reason, phrases, seen)
	})
	return message
}

func tainted(node *corev1.Node) bool { return kube.HasTaint(node, failover.TaintKey(driverName)) }

// awaitHealthy waits until every node is without taints and every pod of the driver is ready.
func (s *suite) awaitHealthy(t *testing.T) {
	t.Helper()
	eventually(t, func() error {
		nodes, err := s.api.Nodes.List(t.Context())
		if err != nil {
			return err
		}
		for _, node := range nodes {
			if len(node.Spec.Taints) > 0 {
				return fmt.Errorf("%s has the taints %v", node.Name, node.Spec.Taints)
			}
		}
		pods, err := s.api.Pods.In(system).List(t.Context())
		count := 0
		for _, p := range pods {
			if component := p.Labels[componentLabel]; ready(p) && (component == "node" || component == "controller") {
				count++
			}
		}
		if want := len(nodes) + 2; count != want {
			return fmt.Errorf("%d of the driver's %d pods are ready (%w)", count, want, err)
		}
		return nil
	})
}

// awaitAttachments waits until that many volumes are attached.
func (s *suite) awaitAttachments(t *testing.T, want int) {
	t.Helper()
	eventually(t, func() error {
		attachments, err := s.api.Attachments.List(t.Context())
		if err == nil && len(attachments) != want {
			return fmt.Errorf("%d volumes are attached, not %d", len(attachments), want)
		}
		return err
	})
}

// metric returns the value of a series in the driver's pod of a component on a node.
func (s *suite) metric(t *testing.T, component string, node *cluster.Host, series string) (value float64) {
	t.Helper()
	pods, err := s.api.Pods.In(system).List(t.Context())
	must(t, err)
	i := slices.IndexFunc(pods, func(p *corev1.Pod) bool {
		return p.Labels[componentLabel] == component && p.Spec.NodeName == node.Name && p.Status.Phase == corev1.PodRunning
	})
	if i < 0 {
		t.Fatalf("%s has no %s pod", node.Name, component)
	}
	path := fmt.Sprintf("/api/v1/namespaces/%s/pods/%s:%d/proxy/metrics", system, pods[i].Name, pods[i].Spec.Containers[0].Ports[0].ContainerPort)
	if _, rest, found := strings.Cut(s.awaitKubectl(t, "get", "--raw", path), "\n"+series+" "); found {
		_, err = fmt.Sscan(rest, &value)
		must(t, err)
	}
	return value
}

// inLabCeph runs a command in the lab Ceph's pod.
func (s *suite) inLabCeph(t *testing.T, command ...string) string {
	t.Helper()
	return s.kubectl(t, append([]string{"exec", "-n", system, cmp.Or(s.cephPod, labCephPod), "--"}, command...)...)
}
