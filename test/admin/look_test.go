package admin_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestStatusAndWho(t *testing.T) {
	t.Parallel()
	claim := claimed("orders")
	v := env.Create(t, claim)
	palisade(t, "who", "shop/orders").want(0, "Nobody holds the volume")
	v.Attach(node1).Fill(0)

	table := palisade(t, "status").want(0).stdout
	for _, row := range []string{
		v.Image() + ` +shop/orders +64Mi +\S+ +node-1 +\S+ ago +ok`,
		`node-2 +10\.0\.0\.102 +hostname=node-2,zone=a +\w+ +\d+ +\ds ago`,
	} {
		if !regexp.MustCompile(`(?m)^` + row + `$`).MatchString(table) {
			t.Errorf("status has no row %s", row)
		}
	}
	status := report[admin.Status](t, "status")
	if !slices.ContainsFunc(status.Volumes, func(listed admin.Volume) bool {
		return listed.ID == v.ID() && len(listed.Health) == 0 && listed.Holders[0].Node == node1 && listed.Holders[0].Alive
	}) {
		t.Errorf("status lacks %s, healthy on node-1", v.ID())
	}

	lock := v.Locks()[0]
	for _, name := range []string{claim.Name, "shop/orders", imageName(v), v.Image(), v.ID()} {
		who := report[admin.Who](t, "who", name)
		if who.ID != v.ID() || len(who.Clients) != 1 {
			t.Fatalf("got %+v, want %s with one client", who, v.ID())
		}
		if c := who.Clients[0]; string(c.Address) != lock.Address || c.LockID != lock.ID || !c.Watching || c.Node != node1 || c.Kernel != (env.Options.Mounter == "krbd") {
			t.Fatalf("got %+v, want node-1 with the lock %+v", c, lock)
		}
	}
	palisade(t, "__complete", "who", "").want(0, "shop/orders\n", imageName(v)+"\n")
	palisade(t, "__complete", "fence", "").want(0, "node-2\n")
}

func TestAmbiguousAndUnknownNames(t *testing.T) {
	t.Parallel()
	first, second := env.Create(t, claimed("twin")), env.Create(t, claimed("twin"))
	palisade(t, "release", "shop/twin", "--yes").want(badUsage, first.ID(), second.ID())
	palisade(t, "who", "shop/nothing").want(notFound, "no volume is called")
	env.Run(t, "rados", "--pool=rbd", "rmomapkey", "palisade.volumes", first.ID())
	palisade(t, "who", imageName(first)).want(0, first.ID())
	palisade(t, "release", "", "--yes").want(notFound)
	palisade(t, "fence", "node-9", "--yes").want(notFound, "no node is called")
}

// apiServer answers with a PV of the volume, bound to claim "moved", and pods. The Kubernetes suite has the real thing.
func apiServer(t *testing.T, v *harness.Volume) *httptest.Server {
	t.Helper()
	pod := func(name, claim string, phase corev1.PodPhase) corev1.Pod {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
		return corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.PodStatus{Phase: phase},
			Spec: corev1.PodSpec{NodeName: node1, Volumes: []corev1.Volume{{VolumeSource: source}}},
		}
	}
	return serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch r.URL.Path {
		case "/api/v1/persistentvolumes":
			_ = json.NewEncoder(w).Encode(corev1.PersistentVolumeList{
				TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeList"},
				Items: []corev1.PersistentVolume{{ObjectMeta: metav1.ObjectMeta{Name: "by-hand"}, Spec: corev1.PersistentVolumeSpec{
					ClaimRef:               &corev1.ObjectReference{Namespace: "bank", Name: "moved"},
					PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{VolumeHandle: v.ID()}},
				}}},
			})
		case "/api/v1/namespaces/bank/pods":
			_ = json.NewEncoder(w).Encode(corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: []corev1.Pod{
				pod("db-0", "moved", corev1.PodRunning), pod("ended", "moved", corev1.PodSucceeded), pod("bystander", "other", corev1.PodRunning),
			}})
		case "/api/v1/namespaces/bank/pods/db-0":
			found := pod("db-0", "moved", corev1.PodRunning)
			found.APIVersion, found.Kind = "v1", "Pod"
			_ = json.NewEncoder(w).Encode(found)
		default:
			http.NotFound(w, r)
		}
	})
}

// serve starts a server inside the lab, where the commands run.
func serve(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	t.Helper()
	server := &httptest.Server{Config: &http.Server{Handler: handler}}
	harness.Must(t, env.Do(func() (err error) {
		server.Listener, err = new(net.ListenConfig).Listen(t.Context(), "tcp", "10.0.0.2:0")
		return err
	}))
	server.Start()
	t.Cleanup(server.Close)
	return server
}

func kubeconfigFor(t *testing.T, server *httptest.Server) string {
	t.Helper()
	return writeFile(t, t.TempDir(), "config", fmt.Sprintf(`{"current-context":"c",
		"contexts":[{"name":"c","context":{"cluster":"c","namespace":"bank"}}],
		"clusters":[{"name":"c","cluster":{"server":%q}}]}`, server.URL))
}

func TestWhoAsksKubernetes(t *testing.T) {
	t.Parallel()
	v := env.Create(t, claimed("original"))
	harness.Must(t, v.Publish(node1))
	server := apiServer(t, v)
	kubeconfig := "--kubeconfig=" + kubeconfigFor(t, server)

	palisade(t, "who", "bank/moved", kubeconfig).want(0, "by-hand", v.ID(), "stop pod bank/db-0.").wantNo("ended").wantNo("bystander")
	palisade(t, "who", "shop/original", kubeconfig).want(notFound)
	for _, name := range []string{"moved", "pvc/moved", "db-0", "pod/db-0", "bank/db-0"} {
		palisade(t, "who", name, kubeconfig).want(0, v.ID()).wantNo("warning")
	}
	palisade(t, "who", "pvc/db-0", kubeconfig).want(notFound)
	palisade(t, "who", "moved", "-n", "shop", kubeconfig).want(notFound)
	server.Close()
	// That could be a pod's name.
	palisade(t, "release", "original", "-n", "shop", "--yes", kubeconfig).want(notFound, "without Kubernetes")
	palisade(t, "release", "pvc/original", "-n", "shop", "--dry-run", kubeconfig).want(0, "(claim shop/original)")
	palisade(t, "who", "shop/original", kubeconfig).want(0, "without Kubernetes", v.ID())
}

func TestUsage(t *testing.T) {
	t.Parallel()
	for command, phrase := range map[string]string{
		"stats":                                  "status",
		"who":                                    "palisade who --help",
		"status -o yaml":                         "table and json",
		"status --node=":                         "--node is empty",
		"who x --namespace=":                     "--namespace",
		"status --colour":                        "--colour",
		"release x --client=10.0.0.2:0/0":        "whole host",
		"release x --client=":                    "not a Ceph client address",
		"release x --node=":                      "--node is empty",
		"release x --node=a --client=b":          "client node",
		"undelete x --image=a@b":                 "--image",
		"setup --pool=a'b":                       "--pool",
		"status --state-pool=rbd-b":              "which is in rbd",
		"status --conf=/no/such/ceph.conf":       "no such file",
		"status --conf=a --cluster-file=b":       "either",
		"status --kubeconfig=/no/such/file.yaml": "kubeconfig",
	} {
		palisade(t, strings.Fields(command)...).want(badUsage, phrase)
	}
	palisade(t, "completion", "bash").want(0, "__start_palisade")
	for _, command := range everyCommand {
		palisade(t, command[0], "--help").want(0, "Examples:\n  palisade "+command[0])
	}
}
