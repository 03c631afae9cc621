package selftest

import (
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"github.com/palisade-csi/palisade/internal/kube"
)

// A cluster is an API server in memory, with a ready driver. It runs each new pod to its end at once.
type cluster struct {
	t       *testing.T
	decoder runtime.Decoder
	// objects is by PLURAL/NAME.
	objects map[string]kube.Object
	// run sets the node and the status of a new pod.
	run func(*corev1.Pod)
}

var testStarted = metav1.NewTime(time.Unix(1000, 0))

func newCluster(t *testing.T) *cluster {
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		t.Fatal(err)
	}
	c := &cluster{t: t, decoder: serializer.NewCodecFactory(scheme).UniversalDeserializer(), objects: map[string]kube.Object{}}
	c.run = func(pod *corev1.Pod) {
		pod.Spec.NodeName, pod.Status.Phase = "a", corev1.PodSucceeded
		if pod.Spec.Affinity != nil {
			pod.Spec.NodeName = "b"
		}
	}
	for _, name := range []string{"test", "node", "controller"} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Name: name, UID: "uid", CreationTimestamp: testStarted,
			Labels: map[string]string{instanceLabel: "palisade", componentLabel: name},
		}}
		pod.Spec.Containers = []corev1.Container{{Image: "palisade"}}
		pod.Status.Phase = corev1.PodRunning
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
		c.objects["pods/"+name] = pod
	}
	return c
}

func (c *cluster) warn(kind, name, reason, message string) *corev1.Event {
	event := &corev1.Event{
		InvolvedObject: corev1.ObjectReference{Kind: kind, Name: name},
		Type:           corev1.EventTypeWarning, Reason: reason, Message: message,
	}
	event.CreationTimestamp = testStarted
	c.objects["events/"+name+reason] = event
	return event
}

var kinds = map[string]string{
	"pods": "Pod", "events": "Event", "persistentvolumeclaims": "PersistentVolumeClaim", "persistentvolumes": "PersistentVolume",
}

// RoundTrip needs no socket, so the test's polls can run on synctest's clock.
func (c *cluster) RoundTrip(request *http.Request) (*http.Response, error) {
	key := strings.TrimPrefix(strings.TrimPrefix(request.URL.Path, "/api/v1/"), "namespaces/ns/")
	code, body := c.answer(request, key)
	response := httptest.NewRecorder()
	response.Header().Set("Content-Type", runtime.ContentTypeJSON)
	response.WriteHeader(code)
	err := json.NewEncoder(response).Encode(body)
	return response.Result(), err
}

func (c *cluster) answer(request *http.Request, key string) (code int, body any) {
	status := func(code int, reason metav1.StatusReason) (int, any) {
		return code, map[string]any{"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason}
	}
	object := c.objects[key]
	switch {
	case request.Method == http.MethodPost:
		if !c.create(key, request.Body) {
			return status(http.StatusConflict, metav1.StatusReasonAlreadyExists)
		}
		return http.StatusCreated, struct{}{}
	case kinds[key] != "":
		var items []kube.Object
		for name, object := range c.objects {
			if path.Dir(name) == key {
				items = append(items, object)
			}
		}
		return http.StatusOK, map[string]any{"apiVersion": "v1", "kind": kinds[key] + "List", "items": items}
	case object == nil:
		return status(http.StatusNotFound, metav1.StatusReasonNotFound)
	case request.Method == http.MethodDelete:
		delete(c.objects, key)
		if pvc, ok := object.(*corev1.PersistentVolumeClaim); ok {
			delete(c.objects, "persistentvolumes/"+pvc.Spec.VolumeName)
		}
	}
	object.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(kinds[path.Dir(key)]))
	return http.StatusOK, object
}

func (c *cluster) create(plural string, body io.Reader) (isNew bool) {
	encoded, _ := io.ReadAll(body)
	decoded, _, err := c.decoder.Decode(encoded, nil, nil)
	if err != nil {
		c.t.Fatal(err)
	}
	object := decoded.(kube.Object)
	key := plural + "/" + object.GetName()
	if c.objects[key] != nil {
		return false
	}
	c.objects[key] = object
	object.SetNamespace("ns")
	switch object := object.(type) {
	case *corev1.Pod:
		c.run(object)
	case *corev1.PersistentVolumeClaim:
		object.Spec.VolumeName = "pv"
		c.objects["persistentvolumes/pv"] = &corev1.PersistentVolume{}
	}
	return true
}

func unschedulable(pod *corev1.Pod) {
	pod.Status.Phase = corev1.PodPending
	pod.Status.Conditions = []corev1.PodCondition{
		{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable, Message: "no node fits"},
	}
}

func TestRun(t *testing.T) {
	const refusal = "rpc error: code = InvalidArgument desc = parameter pool is required"
	const badFolder = "hostPath type check failed: /var/lib/kubelet is not a directory"
	pluginDown := func(c *cluster) {
		c.objects["pods/node"].(*corev1.Pod).Status = corev1.PodStatus{Phase: corev1.PodPending}
	}
	for name, test := range map[string]struct {
		given  func(*cluster)
		passes bool
		// want and unwanted are parts of the output or of the error.
		want     []string
		unwanted string
	}{
		"two nodes": {
			given: func(*cluster) {}, passes: true,
			want: []string{"new volume on node a", "same data on node b", "deleted the claim and its volume"},
		},
		"one node": {
			given: func(c *cluster) {
				run := c.run
				c.run = func(pod *corev1.Pod) {
					if pod.Spec.Affinity != nil {
						unschedulable(pod)
					} else {
						run(pod)
					}
				}
			},
			passes: true, want: []string{"no other can take the pod: no node fits", "same data on node a"},
		},
		"a pod fails": {
			given: func(c *cluster) {
				c.run = func(pod *corev1.Pod) {
					pod.Spec.NodeName, pod.Status.Phase = "a", corev1.PodFailed
					ended := &corev1.ContainerStateTerminated{Reason: "Error", Message: "disk full"}
					pod.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Terminated: ended}}}
				}
			},
			want: []string{"writing to a new volume failed: pod test-write is Failed on node a: Error disk full"},
		},
		"a refused class is not waited for": {
			given: func(c *cluster) {
				c.run = unschedulable
				c.warn("PersistentVolumeClaim", "test", "ProvisioningFailed", refusal)
			},
			want:     []string{"the driver refuses the claim\n  PersistentVolumeClaim test: ProvisioningFailed: " + refusal},
			unwanted: "gave up waiting",
		},
		"a refusal of an earlier run does not count": {
			given: func(c *cluster) {
				c.run = unschedulable
				c.warn("PersistentVolumeClaim", "test", "ProvisioningFailed", refusal).CreationTimestamp = metav1.Unix(999, 0)
			},
			want: []string{"gave up waiting: pod test-write is Pending: no node fits"}, unwanted: "InvalidArgument",
		},
		"another failure to provision may pass": {
			given: func(c *cluster) {
				c.run = unschedulable
				c.warn("PersistentVolumeClaim", "test", "ProvisioningFailed", "rpc error: code = Unavailable")
			},
			want: []string{"gave up waiting", "code = Unavailable"}, unwanted: "refuses",
		},
		"a wrong kubelet folder": {
			given: func(c *cluster) { pluginDown(c); c.warn("Pod", "node", "FailedMount", badFolder) },
			want:  []string{"1 of its pods are not Ready", badFolder + "\nthe Helm value node.kubeletDir must be"},
		},
		"a plugin that is down for another reason": {
			given: func(c *cluster) { pluginDown(c); c.warn("Pod", "node", "FailedMount", "secret not found") },
			want:  []string{"pod node is Pending", "secret not found"}, unwanted: "kubeletDir",
		},
		"no controller": {
			given: func(c *cluster) { delete(c.objects, "pods/controller") },
			want:  []string{"it has 1 node pods and 0 controller pods"},
		},
		"somebody else's PVC of that name is left alone": {
			given: func(c *cluster) { c.objects["persistentvolumeclaims/test"] = &corev1.PersistentVolumeClaim{} },
			want:  []string{"making the claim failed"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := newCluster(t)
				test.given(c)
				before := slices.Sorted(maps.Keys(c.objects))
				client, err := kube.New(&rest.Config{Host: "http://cluster.invalid", Transport: c})
				if err != nil {
					t.Fatal(err)
				}
				var out strings.Builder
				err = Run(t.Context(), Config{Client: client, Namespace: "ns", Pod: "test", Timeout: 10 * time.Second, Out: &out})
				if (err == nil) != test.passes {
					t.Errorf("got the error %v", err)
				}
				if err != nil {
					out.WriteString(err.Error())
				}
				for _, want := range test.want {
					if !strings.Contains(out.String(), want) {
						t.Errorf("%q is missing from:\n%s", want, &out)
					}
				}
				if test.unwanted != "" && strings.Contains(out.String(), test.unwanted) {
					t.Errorf("%q is in:\n%s", test.unwanted, &out)
				}
				if after := slices.Sorted(maps.Keys(c.objects)); !slices.Equal(after, before) {
					t.Errorf("the cluster had %q, and is left with %q", before, after)
				}
			})
		})
	}
}
