package kube_test

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/palisade-csi/palisade/internal/kube"
)

// An exchange is a request that the API server expects, as "METHOD URI", and its answer.
type exchange struct {
	request string
	answer  string
	// code is 200 if it is zero.
	code int
}

func failure(request string, code int, reason metav1.StatusReason) exchange {
	const form = `{"apiVersion":"v1","kind":"Status","status":"Failure","code":%d,"reason":%q,"message":"the server says %[2]s"}`
	return exchange{request, fmt.Sprintf(form, code, reason), code}
}

// expect returns a client of a server that wants exactly those requests, and a channel of their bodies.
func expect(t *testing.T, exchanges ...exchange) (*kube.Client, <-chan []byte) {
	t.Helper()
	script, bodies := make(chan exchange, len(exchanges)), make(chan []byte, len(exchanges))
	for _, e := range exchanges {
		script <- e
	}
	close(script)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next := <-script
		if got := r.Method + " " + r.URL.RequestURI(); got != next.request {
			t.Errorf("got the request %q, want %q", got, next.request)
		}
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Content-Type", runtime.ContentTypeJSON)
		w.WriteHeader(max(next.code, http.StatusOK))
		_, _ = io.WriteString(w, next.answer)
		if next.request != "" {
			bodies <- body
		}
	}))
	t.Cleanup(func() {
		server.Close()
		for missing := range script {
			t.Errorf("the request %q never came", missing.request)
		}
	})
	client, err := kube.New(&rest.Config{Host: server.URL})
	must(t, err)
	return client, bodies
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantParts(t *testing.T, body []byte, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(string(body), part) {
			t.Errorf("%s lacks %s", body, part)
		}
	}
}

// decodeProtobuf takes off the API's envelope, which starts with four magic bytes.
func decodeProtobuf(t *testing.T, body []byte, into interface{ Unmarshal([]byte) error }) {
	t.Helper()
	var envelope runtime.Unknown
	must(t, envelope.Unmarshal(body[4:]))
	must(t, into.Unmarshal(envelope.Raw))
}

var (
	db    = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "db", UID: "uid-db", ResourceVersion: "7"}}
	nodeA = &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "a", ResourceVersion: "7"},
		Spec:       corev1.NodeSpec{Taints: []corev1.Taint{{Key: "gpu", Effect: corev1.TaintEffectNoExecute}}},
	}
)

func TestReadsGiveTheirTypeOrAnError(t *testing.T) {
	client, _ := expect(t,
		exchange{request: "GET /api/v1/namespaces/kube-system", answer: `{"apiVersion":"v1","kind":"Namespace","metadata":{"uid":"id"}}`},
		exchange{
			request: "GET /api/v1/namespaces/ns/pods?labelSelector=app%3Ddb",
			answer:  `{"apiVersion":"v1","kind":"PodList","items":[{"metadata":{"name":"db-0"}},{"metadata":{"name":"db-1"}}]}`,
		},
		failure("GET /apis/storage.k8s.io/v1/volumeattachments/gone", http.StatusNotFound, metav1.StatusReasonNotFound),
		exchange{request: "GET /api/v1/nodes/a", answer: `{"apiVersion":"v1","kind":"Pod"}`})
	if id, err := client.ClusterID(t.Context()); id != "id" || err != nil {
		t.Errorf("got %q, %v", id, err)
	}
	if pods, err := client.Pods.In("ns").Labelled("app=db").List(t.Context()); len(pods) != 2 || pods[1].Name != "db-1" {
		t.Errorf("got %v, %v", pods, err)
	}
	if _, err := client.Attachments.Get(t.Context(), "gone"); !apierrors.IsNotFound(err) {
		t.Errorf("got %v", err)
	}
	if _, err := client.Nodes.Get(t.Context(), "a"); err == nil {
		t.Error("a pod passed for a node")
	}
}

func TestADeleteCannotReachASuccessor(t *testing.T) {
	deletion := exchange{request: "DELETE /api/v1/namespaces/ns/pods/db"}
	client, bodies := expect(t, deletion, deletion, deletion)
	check := func(err error, version string, atOnce bool) {
		t.Helper()
		must(t, err)
		var got metav1.DeleteOptions
		decodeProtobuf(t, <-bodies, &got)
		if *got.Preconditions.UID != db.UID || version != "" && *got.Preconditions.ResourceVersion != version {
			t.Errorf("got the preconditions %v", got.Preconditions)
		}
		if grace := got.GracePeriodSeconds; (grace != nil) != atOnce || atOnce && *grace != 0 {
			t.Errorf("got %v, want at once = %t", &got, atOnce)
		}
	}
	check(client.DeletePod(t.Context(), db, false), "7", false)
	check(client.DeletePod(t.Context(), db, true), "7", true)
	check(client.Pods.ForceDelete(t.Context(), db), "", true)
}

func TestADisruptionFailsThePodOnlyIfAsked(t *testing.T) {
	patch := exchange{request: "PATCH /api/v1/namespaces/ns/pods/db/status", answer: `{"apiVersion":"v1","kind":"Pod"}`}
	client, bodies := expect(t, patch, patch)
	for _, failedAt := range []time.Time{{}, time.Unix(1000, 0)} {
		_, err := client.Disrupt(t.Context(), db, kube.Disruption{Reason: "Fenced", FailedAt: failedAt})
		must(t, err)
		body := <-bodies
		wantParts(t, body, `"uid":"uid-db"`, `"type":"DisruptionTarget"`, `"reason":"Fenced"`)
		if strings.Contains(string(body), `"phase":"Failed"`) == failedAt.IsZero() {
			t.Errorf("failed at %v: got %s", failedAt, body)
		}
	}
}

func TestATaintKeepsTheOthersAndNeedsAnUnchangedNode(t *testing.T) {
	patch := exchange{request: "PATCH /api/v1/nodes/a"}
	client, bodies := expect(t, patch, patch)
	must(t, client.AddTaint(t.Context(), nodeA, "failed"))
	wantParts(t, <-bodies, `"resourceVersion":"7"`, `[{"key":"gpu","effect":"NoExecute"},{"key":"failed","effect":"NoSchedule"}]`)
	must(t, client.RemoveTaint(t.Context(), nodeA, "gpu"))
	wantParts(t, <-bodies, `"resourceVersion":"7"`, `"taints":[]`)
	if !kube.HasTaint(nodeA, "gpu") || kube.HasTaint(nodeA, "failed") {
		t.Errorf("the shared node was changed: %v", nodeA.Spec.Taints)
	}
}

func TestForgettingAVolumeKeepsOneThatTheKubeletAddedMeanwhile(t *testing.T) {
	read := func(version int, inUse string) exchange {
		const form = `{"apiVersion":"v1","kind":"Node","metadata":{"resourceVersion":"%d"},"status":{"volumesInUse":[%s]}}`
		return exchange{request: "GET /api/v1/nodes/a", answer: fmt.Sprintf(form, version, inUse)}
	}
	const patch = "PATCH /api/v1/nodes/a/status"
	client, bodies := expect(t,
		read(1, `"old"`), failure(patch, http.StatusConflict, metav1.StatusReasonConflict),
		read(2, `"old","new"`), exchange{request: patch},
		read(3, `"new"`))
	for range 2 {
		must(t, client.ForgetVolumesInUse(t.Context(), "a", []corev1.UniqueVolumeName{"old"}))
	}
	for range 3 {
		<-bodies
	}
	wantParts(t, <-bodies, `"resourceVersion":"2"`, `"volumesInUse":["new"]`)
}

func TestAPatchOfAPVChangesOneThing(t *testing.T) {
	patch := exchange{request: "PATCH /api/v1/persistentvolumes/pv"}
	client, bodies := expect(t, patch, patch)
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv", UID: "u"}}
	must(t, client.SetReclaimPolicy(t.Context(), pv, corev1.PersistentVolumeReclaimRetain))
	wantParts(t, <-bodies, `{"metadata":{"uid":"u"},"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	must(t, client.DropFinalizers(t.Context(), pv))
	wantParts(t, <-bodies, `{"metadata":{"uid":"u","finalizers":[]},"spec":{}}`)
}

func TestARecorderSendsEachEventOnceAndCutsALongMessage(t *testing.T) {
	client, bodies := expect(t,
		exchange{request: "POST /api/v1/namespaces/ns/events"}, exchange{request: "POST /api/v1/namespaces/default/events"})
	recorder := kube.NewRecorder(t.Context(), client, "driver", slog.New(slog.DiscardHandler))
	event := kube.Event{About: kube.Refer(db), Warning: true, Reason: "Fenced", Message: strings.Repeat("€", 400)}
	recorder.Record(event)
	event.About = append(event.About, kube.Refer(nodeA)...)
	recorder.Record(event)
	for _, kind := range []string{"Pod", "Node"} {
		var got corev1.Event
		decodeProtobuf(t, <-bodies, &got)
		if got.InvolvedObject.Kind != kind || got.Type != corev1.EventTypeWarning || got.Source.Component != "driver" ||
			got.Message != strings.Repeat("€", 341) {
			t.Errorf("about a %s: got %v", kind, &got)
		}
	}
}

func TestAnEventThatAnotherReplicaWroteIsUpdated(t *testing.T) {
	const create = "POST /api/v1/namespaces/ns/events"
	event := kube.Event{About: kube.Refer(db), Reason: "Fenced", Subject: "client", Message: "first"}
	first, bodies := expect(t, exchange{request: create})
	must(t, first.RecordNow(t.Context(), "driver", event))
	var stored corev1.Event
	decodeProtobuf(t, <-bodies, &stored)

	second, bodies := expect(t, failure(create, http.StatusConflict, metav1.StatusReasonAlreadyExists),
		exchange{request: "PATCH /api/v1/namespaces/ns/events/" + stored.Name})
	event.Message = "second"
	must(t, second.RecordNow(t.Context(), "driver", event))
	<-bodies
	wantParts(t, <-bodies, `"message":"second"`)
}

func TestAKindOfClassThatIsNotServedHasNoneButADenialIsAnError(t *testing.T) {
	client, _ := expect(t,
		exchange{request: "GET /apis/storage.k8s.io", answer: `{"preferredVersion":{"groupVersion":"storage.k8s.io/v1"}}`},
		exchange{request: "GET /apis/storage.k8s.io/v1/storageclasses", answer: `{"items":[{"metadata":{"name":"fast"},"provisioner":"d"}]}`},
		failure("GET /apis/snapshot.storage.k8s.io", http.StatusNotFound, metav1.StatusReasonNotFound),
		failure("GET /apis/storage.k8s.io", http.StatusForbidden, metav1.StatusReasonForbidden))
	classes, err := client.Classes(t.Context(), kube.StorageClass)
	if len(classes) != 1 || classes[0].String() != "StorageClass fast" || classes[0].Driver != "d" {
		t.Errorf("got %v, %v", classes, err)
	}
	if classes, err := client.Classes(t.Context(), kube.SnapshotClass); classes != nil || err != nil {
		t.Errorf("got %v, %v", classes, err)
	}
	if _, err := client.Classes(t.Context(), kube.AttributesClass); !apierrors.IsForbidden(err) {
		t.Errorf("got %v", err)
	}
}

func TestOnlyTheSecretsThatSidecarsReadAreListed(t *testing.T) {
	class := kube.Class{Parameters: map[string]string{
		"csi.storage.k8s.io/provisioner-secret-name": "new", "csi.storage.k8s.io/provisioner-secret-namespace": "ns",
		"csiProvisionerSecretName": "old", "csiProvisionerSecretNamespace": "ns",
		"csi.storage.k8s.io/node-stage-secret-name": "node", "csiNodeStageSecretName": "node", "pool": "rbd",
	}}
	want := []types.NamespacedName{{Namespace: "ns", Name: "new"}, {Namespace: "ns", Name: "old"}}
	if got := class.SidecarSecrets(); !slices.Equal(got, want) {
		t.Errorf("of a class: got %v", got)
	}
	pv := &corev1.PersistentVolume{}
	pv.Annotations = map[string]string{kube.DeletionSecretNamespace: "ns", kube.DeletionSecretName: "old"}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		ControllerExpandSecretRef: &corev1.SecretReference{Namespace: "ns", Name: "new"},
		NodeStageSecretRef:        &corev1.SecretReference{Namespace: "ns", Name: "node"},
	}
	if got := kube.SidecarSecrets(pv); !slices.Equal(got, want) {
		t.Errorf("of a PV: got %v", got)
	}
}

func TestATemplateInASecretsNamespaceAsksForAllNamespaces(t *testing.T) {
	client, bodies := expect(t,
		exchange{request: "POST /apis/authorization.k8s.io/v1/subjectaccessreviews", answer: `{"status":{"allowed":true}}`})
	allowed, err := client.MayReadSecret(t.Context(),
		types.NamespacedName{Namespace: "ns", Name: "controller"}, types.NamespacedName{Namespace: "${pvc.namespace}", Name: "key"})
	if !allowed || err != nil {
		t.Fatalf("got %t, %v", allowed, err)
	}
	wantParts(t, <-bodies, `"system:serviceaccount:ns:controller"`, `{"verb":"get","resource":"secrets","name":"key"}`)
}

func TestTheRequesterIsTheObjectThatKubectlDescribes(t *testing.T) {
	got := kube.Requester("pvc-12-34", map[string]string{"csi.storage.k8s.io/pvc/namespace": "ns", "csi.storage.k8s.io/pvc/name": "data"})
	want := corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: "ns", Name: "data", UID: "12-34"}
	if len(got) != 1 || got[0] != want {
		t.Errorf("got %v", got)
	}
	if got := kube.Requester("pvc-12-34", nil); got != nil {
		t.Errorf("without the sidecar's metadata, got %v", got)
	}
}

func TestACacheHoldsTrimmedObjects(t *testing.T) {
	const pod = `{"apiVersion":"v1","kind":"Pod","metadata":{"name":"db","labels":{"a":"b"},"managedFields":[{"manager":"m"}]}}`
	const end = `{"apiVersion":"v1","kind":"Pod","metadata":{"resourceVersion":"1","annotations":{"k8s.io/initial-events-end":"true"}}}`
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", runtime.ContentTypeJSON)
		if !r.URL.Query().Has("watch") {
			_, _ = fmt.Fprintf(w, `{"apiVersion":"v1","kind":"PodList","metadata":{"resourceVersion":"1"},"items":[%s]}`, pod)
			return
		}
		_, _ = fmt.Fprintf(w, `{"type":"ADDED","object":%s}{"type":"BOOKMARK","object":%s}`, pod, end)
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}))
	t.Cleanup(server.Close)
	client, err := kube.New(&rest.Config{Host: server.URL})
	must(t, err)
	cache := client.Pods.Cache(t.Context(), func(pod *corev1.Pod) { pod.Labels = nil })
	for !cache.HasSynced() {
		time.Sleep(time.Millisecond)
	}
	if pods := cache.List(); len(pods) != 1 || pods[0].Name != "db" || pods[0].Labels != nil || pods[0].ManagedFields != nil {
		t.Errorf("got %v", pods)
	}
}

func TestAnEmptyKubeconfigIsToldFromAMissingOne(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	path := filepath.Join(t.TempDir(), "config")
	if _, err := kube.Connect(path, ""); err == nil || errors.Is(err, kube.ErrNotConfigured) {
		t.Errorf("a missing file gave %v", err)
	}
	must(t, os.WriteFile(path, nil, 0o600))
	if _, err := kube.Connect(path, ""); !errors.Is(err, kube.ErrNotConfigured) {
		t.Errorf("an empty file gave %v", err)
	}
}
