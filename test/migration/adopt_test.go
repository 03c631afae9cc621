package migration

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	fsadmin "github.com/ceph/go-ceph/cephfs/admin"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/driver"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/test/harness"
)

// oneClaim is an API server with the claim default/files and its PV. The suite e2e has the real one.
type oneClaim struct {
	t          *testing.T
	kubeconfig string
	mu         sync.Mutex
	pv         *corev1.PersistentVolume
}

func serveClaim(t *testing.T, handle string, attributes map[string]string) *oneClaim {
	c := &oneClaim{t: t, kubeconfig: filepath.Join(t.TempDir(), "kubeconfig"), pv: &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pv-files", UID: "first"},
		Spec: corev1.PersistentVolumeSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany},
			ClaimRef:    &corev1.ObjectReference{Namespace: "default", Name: "files", UID: types.UID(harness.Name("uid"))},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: "rook-ceph.cephfs.csi.ceph.com", VolumeHandle: handle, VolumeAttributes: attributes,
				NodeStageSecretRef: &corev1.SecretReference{Namespace: "rook-ceph", Name: "rook-csi-cephfs-node"},
			}},
		},
	}}
	server := &httptest.Server{Config: &http.Server{Handler: c, ReadHeaderTimeout: time.Minute}}
	must(t, env.Do(func() (err error) {
		server.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	server.Start()
	t.Cleanup(server.Close)
	must(t, os.WriteFile(c.kubeconfig, fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"clusters": [{"name": "c", "cluster": {"server": %q}}], "contexts": [{"name": "c", "context": {"cluster": "c"}}]}`,
		server.URL), 0o600))
	return c
}

func (c *oneClaim) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var answer runtime.Object
	var kind string
	version := "v1"
	switch path.Base(r.URL.Path) {
	case "files":
		kind, answer = "PersistentVolumeClaim", &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "files", UID: c.pv.Spec.ClaimRef.UID},
			Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: c.pv.Name},
			Status:     corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound},
		}
	case "pv-files", "persistentvolumes":
		if r.Method == http.MethodPost {
			c.pv = c.decodePV(r.Body)
		}
		c.pv.Status.Phase = corev1.VolumeBound
		kind, answer = "PersistentVolume", c.pv
	case "nodes":
		labels := map[string]string{"topology." + driver.DefaultName + "/" + volume.CephDomain: "true"}
		kind, answer = "NodeList", &corev1.NodeList{Items: []corev1.Node{{ObjectMeta: metav1.ObjectMeta{Labels: labels}}}}
	case "pods":
		kind, answer = "PodList", &corev1.PodList{}
	case "volumeattachments":
		version, kind, answer = "storage.k8s.io/v1", "VolumeAttachmentList", &storagev1.VolumeAttachmentList{}
	default:
		kind, answer = "Event", &corev1.Event{}
	}
	answer.GetObjectKind().SetGroupVersionKind(schema.FromAPIVersionAndKind(version, kind))
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer)
}

func (c *oneClaim) decodePV(body io.Reader) *corev1.PersistentVolume {
	scheme, pv := runtime.NewScheme(), &corev1.PersistentVolume{}
	encoded, err := io.ReadAll(body)
	if err = cmp.Or(err, corev1.AddToScheme(scheme)); err == nil {
		_, _, err = protobuf.NewSerializer(scheme, scheme).Decode(encoded, nil, pv)
	}
	if err != nil {
		c.t.Error(err)
	}
	return pv
}

func (c *oneClaim) source() *corev1.CSIPersistentVolumeSource {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pv.Spec.CSI.DeepCopy()
}

// adopt runs the command, which must say the phrase.
func (c *oneClaim) adopt(phrase string, flags ...string) {
	c.t.Helper()
	argv := append([]string{"palisade", "adopt", "default/files", "--kubeconfig", c.kubeconfig}, flags...)
	if output, err := env.Output(harness.Context(c.t), argv...); !strings.Contains(fmt.Sprint(output, err), phrase) {
		c.t.Fatalf("adopt %s gave %q and %v, want %q", flags, output, err, phrase)
	}
}

func TestAdoptingASubvolumeAndGivingItBack(t *testing.T) {
	t.Parallel()
	fs := openOldFS(t)
	old := fs.volume("csi")
	snapshot := fs.snapshot(old)
	attributes := old.attributes()
	attributes["kernelMountOptions"], attributes["fuseMountOptions"] = "rasize=4096", "max_read=65536"
	claim := serveClaim(t, old.handle, attributes)
	original, v := claim.source(), old.pv(t, files)

	claim.adopt("would move", "--dry-run")
	if records := fs.records(old); len(records) > 0 {
		t.Fatalf("a dry run has created %q", records)
	}
	claim.adopt("has moved")
	if got := claim.source(); got.NodeStageSecretRef != nil || !maps.Equal(got.VolumeAttributes, attributes) {
		t.Errorf("the adopted PV has %v", got)
	}
	v.VolumeContext = attributes
	pod := v.Attach(node1)
	data := pod.Fill(0)
	_, err := pod.Node.Run(harness.Context(t), "mkdir", path.Join(pod.Path, "inside"))
	must(t, err)
	claim.adopt("still published", "--undo")
	own := v.TakeSnapshot()
	pod.Detach()
	claim.adopt("Palisade's snapshot", "--undo")
	must(t, deleteSnapshot(t, own.GetSnapshotId()))

	// To the subvolume's record, the mount of a folder inside it is anybody's.
	inside := folderPV(t, old.path+"/inside", files).Attach(node2)
	claim.adopt("still mounted by client.", "--undo")
	inside.Detach()
	copyOf(t, harness.Claim{FromSnapshot: snapshot.handle}) // ceph-csi's own snapshot is no obstacle, in the record or not
	claim.adopt("has moved", "--undo")
	if got := claim.source(); !equality.Semantic.DeepEqual(got, original) || !fs.has(old.object()) {
		t.Errorf("the PV has %v, or the journal has lost its entry", got)
	}

	inside = inside.Volume.Attach(node2)
	claim.adopt("still mounted by client.")
	inside.Detach()
	_, err = fs.admin.ResizeSubVolume(lab.Filesystem, "csi", old.cephName, fsadmin.ByteCount(4*size), true)
	must(t, err)
	claim.adopt("has moved")
	if grown := v.TakeSnapshot(); grown.GetSizeBytes() != 4*size {
		t.Errorf("the record has missed ceph-csi's growth: %v", grown)
	}

	// The mounts of a volume's own holders do not keep a second PV of its folder from moving.
	v.Attach(node1).Want(0, data)
	static := serveClaim(t, harness.Name("static"), folderAttributes(old.path+"/"))
	static.adopt("has moved")
}
