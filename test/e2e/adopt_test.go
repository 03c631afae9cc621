//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/kube"
)

// A move makes this many changes in Kubernetes.
const adoptWrites = 4

// palisade runs an operator's command in the controller's pod.
func (s *suite) palisade(arguments ...string) (string, error) {
	return s.Kubectl("", append([]string{"exec", "-n", system, "deployment/palisade-controller", "--", "palisade"}, arguments...)...)
}

func (s *suite) expectPalisade(t *testing.T, arguments string, succeeds bool, phrases ...string) {
	t.Helper()
	out, err := s.palisade(strings.Fields(arguments)...)
	for _, phrase := range phrases {
		if (err == nil) != succeeds || !strings.Contains(fmt.Sprint(out, err), phrase) {
			t.Fatalf("palisade %s: want %q and success = %t, got %v: %s", arguments, phrase, succeeds, err, out)
		}
	}
}

// bind creates an old claim and its PV, and returns the PV once they are bound.
func (s *suite) bind(t *testing.T, c oldClaim) *corev1.PersistentVolume {
	t.Helper()
	s.create(t, c)
	// Kubernetes may have looked at the claim before it saw the PV. A change makes it look now, rather than within 15 s.
	s.kubectl(t, "annotate", "pvc/"+c.Name, "e2e/poked=true")
	return s.awaitPV(t, c)
}

// awaitPV returns the PV of an old claim once that is bound.
func (s *suite) awaitPV(t *testing.T, c oldClaim) *corev1.PersistentVolume {
	t.Helper()
	eventually(t, func() error {
		found, err := s.api.Claims.In("default").Get(t.Context(), c.Name)
		if err == nil && found.Status.Phase != corev1.ClaimBound {
			return fmt.Errorf("claim %s is %s", c.Name, found.Status.Phase)
		}
		return err
	})
	pv, err := s.api.Volumes.Get(t.Context(), "pv-"+c.Name)
	must(t, err)
	return pv
}

func (s *suite) expectPV(t *testing.T, c oldClaim, want *corev1.PersistentVolume) {
	t.Helper()
	got := s.awaitPV(t, c)
	if !equality.Semantic.DeepEqual(got.Spec, want.Spec) || !equality.Semantic.DeepEqual(got.Annotations, want.Annotations) || got.DeletionTimestamp != nil {
		t.Fatalf("the PV is\n%v\nand not\n%v", got, want)
	}
}

func (s *suite) adoptOneClaim(t *testing.T, single oldClaim) {
	original := s.bind(t, single)

	out, _ := s.palisade("doctor") // whether it passes is not this test's matter
	for _, phrase := range []string{"shared-files cannot move: it is on CephFS", "secret-files cannot move: ceph-csi encrypts", "can move"} {
		if !strings.Contains(out, phrase) {
			t.Errorf("the doctor does not say %q:\n%s", phrase, out)
		}
	}
	s.expectPalisade(t, "adopt default/none", false, "does not exist")
	s.expectPalisade(t, "adopt default/files --undo", false, "was not adopted")
	s.expectPalisade(t, "adopt default/single --driver-name=absent", false, "no node runs")
	setMountOptions := func(list string) {
		s.kubectl(t, "patch", "pv/"+original.Name, "--type=merge", "-p", `{"spec": {"mountOptions": `+list+`}}`)
	}
	setMountOptions(`["_netdev", "remount"]`)
	s.expectPalisade(t, "adopt default/single", false, "mountOptions", "remount", "kubectl edit pv")
	setMountOptions(`["_netdev"]`)
	original = s.awaitPV(t, single)
	s.expectPalisade(t, "adopt default/single --dry-run", true, "would move", rookDriver)
	s.expectPV(t, single, original)

	// These PVs are all for the one image, with the policy Delete, so a slip costs the data that is read below.
	client := s.labCephClient(t)
	var interruptions sync.WaitGroup
	defer interruptions.Wait()
	interruptions.Go(func() { t.Run("subvolume", s.adoptSubvolume) })
	for writes := range adoptWrites + 1 {
		for _, undo := range []bool{false, true} {
			twin := single
			twin.Name = fmt.Sprintf("cut-%d-undo-%t", writes, undo)
			interruptions.Go(func() { t.Run(twin.Name, func(t *testing.T) { s.interruptAdoption(t, client, twin, writes, undo) }) })
		}
	}
	s.expectPalisade(t, "adopt default/single", true, "moved", driverName)
	s.awaitEvent(t, "PersistentVolumeClaim/single", "VolumeMoved", driverName, "No data was lost")
	s.expectPalisade(t, "adopt default/single", true, "already")
	s.expectPalisade(t, "adopt default/single --undo", true, "moved", rookDriver)
	s.expectPV(t, single, original)
	s.expectPalisade(t, "adopt default/single", true, "moved")
	interruptions.Wait()

	s.growOffline(t, "single")
	if node := s.run(t, pod{Name: "single", Claim: "single"}); node != "node-3" {
		t.Errorf("the pod runs on %s, outside the volume's zone", node)
	}
	s.expectGrownInheritance(t, "single")
	s.expectPalisade(t, "adopt default/single --undo", false, "still being used by pod single")
}

// adoptSubvolume moves a claim of ceph-csi's CephFS driver there, back and there again.
func (s *suite) adoptSubvolume(t *testing.T) {
	const uuid, oldDriver = "5d0c8a1e-7b52-4f0e-9c1d-2a6b3e4f7a90", "rook-ceph.cephfs.csi.ceph.com"
	fscid, err := strconv.Atoi(strings.TrimSpace(s.inLabCeph(t, "sh", "-ec", `uuid=$0
		ceph fs subvolumegroup create shared old >&2
		ceph fs subvolume create shared csi-vol-$uuid --group_name old --size 16777216 >&2
		rados -p shared-metadata -N csi setomapval csi.volume.$uuid csi.volname pv-old-files >&2
		ceph fs get shared | sed -n "s/^Filesystem 'shared' (\([0-9]*\)).*/\1/p"`, uuid)))
	must(t, err)
	s.createManifest(t, fmt.Sprintf(`---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: pv-old-files, annotations: {pv.kubernetes.io/provisioned-by: %[1]s}},
  spec: {accessModes: [ReadWriteMany], capacity: {storage: 16Mi}, storageClassName: rook-cephfs,
    persistentVolumeReclaimPolicy: Delete, claimRef: {namespace: default, name: old-files},
    csi: {driver: %[1]s, volumeHandle: %[2]s, nodeStageSecretRef: {name: rook-csi-cephfs-node, namespace: rook-ceph},
      volumeAttributes: {clusterID: ceph, fsName: shared, subvolumeName: csi-vol-%[3]s}}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: old-files, labels: {e2e/brief: "true"}},
  spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 16Mi}}, storageClassName: rook-cephfs,
    volumeName: pv-old-files}}`, oldDriver, cephcsi.Handle{Cluster: "ceph", Pool: int64(fscid), UUID: uuid}, uuid))
	c := oldClaim{Name: "old-files"}
	s.kubectl(t, "annotate", "pvc/"+c.Name, "e2e/poked=true")
	original := s.awaitPV(t, c)

	s.expectPalisade(t, "adopt default/old-files", true, "moved", driverName)
	s.expectPalisade(t, "adopt default/old-files --undo", true, "moved", oldDriver)
	s.expectPV(t, c, original)
	s.expectPalisade(t, "adopt default/old-files", true, "moved")
	s.run(t, pod{Name: c.Name, Claim: c.Name})
	s.expectOutput(t, c.Name, `echo kept >/data/file; df -m /data | awk 'END {print $2}'`, "16")
}

// interruptAdoption cuts a move off after that many changes, and then finishes it or takes it back.
func (s *suite) interruptAdoption(t *testing.T, client *ceph.Client, c oldClaim, writes int, undo bool) {
	original := s.bind(t, c)
	config, err := clientcmd.BuildConfigFromFlags("", s.Kubeconfig())
	must(t, err)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return &cutOff{next: next, allowed: writes} })
	operator := admin.Admin{Ceph: client, DriverName: driverName, Timeout: patience, Warn: func(m string) { t.Log(m) }}
	request := cephcsi.AdoptRequest{PVC: "default/" + c.Name}
	operator.Kube, err = kube.New(config)
	must(t, err)
	if _, err := operator.Adopt(t.Context(), request, ""); !errors.Is(err, errCutOff) {
		t.Fatalf("got %v, want the move to be cut off", err)
	}

	operator.Kube, request.Undo = s.api, undo
	outcome, err := operator.Adopt(t.Context(), request, "")
	must(t, err)
	if !outcome.Resumed {
		t.Error("the second run knew nothing of the first")
	}
	if undo {
		s.expectPV(t, c, original)
		request.Undo = false
		_, err = operator.Adopt(t.Context(), request, "") // so that its deletion does not wait for a driver that is not there
		must(t, err)
	}
	if pv := s.awaitPV(t, c); pv.Spec.CSI.Driver != driverName || pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
		t.Errorf("the PV has the driver %s and the policy %s", pv.Spec.CSI.Driver, pv.Spec.PersistentVolumeReclaimPolicy)
	}
}

var errCutOff = errors.New("the test cut the connection")

// cutOff lets some writes through, and fails the next write, or any request once a whole move has passed.
type cutOff struct {
	next            http.RoundTripper
	allowed, passed int
}

func (c *cutOff) RoundTrip(request *http.Request) (*http.Response, error) {
	write := request.Method != http.MethodGet
	if c.allowed == c.passed && (write || c.passed == adoptWrites) {
		return nil, errCutOff
	}
	if write {
		c.passed++
	}
	return c.next.RoundTrip(request)
}

// labCephClient reaches the lab Ceph from the test, with the driver's key.
func (s *suite) labCephClient(t *testing.T) *ceph.Client {
	t.Helper()
	dir := t.TempDir()
	for name, text := range map[string]string{
		"config.json": fmt.Sprintf(`[{"clusterID": "ceph", "monitors": ["%s:6789"]}]`, s.nodes[0].Address),
		"userID":      "palisade",
		"userKey":     s.kubectl(t, "get", "secret", "palisade-lab-key", "-n", system, "-o", "go-template={{base64decode .data.userKey}}"),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	client := ceph.NewClient(ceph.Config{ClusterFile: filepath.Join(dir, "config.json"), CredentialsDir: dir, StatePool: "rbd"})
	t.Cleanup(client.Close)
	return client
}
