//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// volumes runs what users do with claims, all at once. Then it deletes them, and expects their images to go.
func (s *suite) volumes(t *testing.T) {
	s.kubectl(t, "create", "-f", "testdata/classes.yaml")
	s.expectPlugin(t, "", "status", 0, "HEARTBEAT")
	old := s.layOutRook(t)
	sideBySide(t, map[string]func(*testing.T){
		"MoveToLateNode":     s.moveToLateNode,
		"SnapshotAndClone":   s.snapshotAndClone,
		"Growth":             s.growth,
		"RawBlock":           s.rawBlock,
		"Topology":           s.topology,
		"OnePod":             s.onePod,
		"ExclusiveClass":     s.exclusiveClass,
		"GroupSnapshot":      s.groupSnapshot,
		"AttributesClass":    s.attributesClass,
		"IgnoredParameters":  s.ignoredParameters,
		"DoctorReadsClasses": s.doctorReadsClasses,
		"Trimming":           s.trimming,
		"Schedule":           s.schedule,
		"ClaimExceedsPool":   s.claimExceedsPool,
		"Commands":           s.commands,
		"Plugin":             s.plugin,
		"Passphrase":         s.passphrase,
		"Vault":              s.vault,
		"Examples":           s.examples,
		"AdoptOneClaim":      func(t *testing.T) { s.adoptOneClaim(t, old.single) },
		"ReplaceRook":        func(t *testing.T) { s.replaceRook(t, old) },
	})

	s.kubectl(t, "delete", "pods,pvc", "--selector=e2e/brief", "--wait=false")
	s.kubectl(t, "delete", "pv", "--selector=e2e/rook", "--wait=false")
	s.kubectl(t, "delete", "volumesnapshots", "--all", "--wait=false")
	s.awaitAttachments(t, len(s.writers))
	eventually(t, func() error {
		volumes, err := s.api.Volumes.List(t.Context())
		if err == nil && len(volumes) != len(s.writers) {
			return fmt.Errorf("%d PVs are left", len(volumes))
		}
		return err
	})
	eventually(t, func() error {
		if left := s.kubectl(t, "get", "volumesnapshotcontents", "-o", "name"); left != "" {
			return fmt.Errorf("snapshots are left: %s", left)
		}
		return nil
	})
	if images := strings.Fields(s.inLabCeph(t, "rbd", "ls")); len(images) != len(s.writers) {
		t.Errorf("only the writers' images should be left, but there are %q", images)
	}
	s.removeRook(t)
}

func (s *suite) examples(t *testing.T) {
	s.kubectl(t, "apply", "--dry-run=server", "-f", "../../deploy/examples", "-f", "../../deploy/manifests/palisade.yaml")
}

func (s *suite) expectOutput(t *testing.T, pod, script, want string) {
	t.Helper()
	if got := s.shell(t, pod, script); got != want {
		t.Errorf("in pod %s, %q printed %q, not %q", pod, script, got, want)
	}
}

// moveToLateNode also covers fsGroup, and the Event that explains Kubernetes' own Multi-Attach refusal.
func (s *suite) moveToLateNode(t *testing.T) {
	s.run(t, pod{Name: "early", Claim: "moving", Node: "node-1", Group: 4242}, claim{Name: "moving"})
	s.expectOutput(t, "early", "echo kept >/data/file; stat -c %g /data/file", "4242")

	late := s.NewNode("topology.kubernetes.io/zone=c")
	must(t, late.Join("palisade"))
	s.create(t, pod{Name: "late", Claim: "moving", Node: late.Name})
	for _, object := range []string{"Pod/late", "PersistentVolumeClaim/moving"} {
		s.awaitEvent(t, object, "VolumeHeld", `still being used by node "node-1"`, "that node is alive", "delete pod early")
	}
	s.kubectl(t, "delete", "pod", "early")
	s.awaitPod(t, "default", "late")
	s.expectOutput(t, "late", "cat /data/file", "kept")

	s.kubectl(t, "delete", "pod", "late")
	eventually(t, func() error {
		node, err := s.api.Nodes.Get(t.Context(), late.Name)
		if err == nil && len(node.Status.VolumesAttached)+len(node.Status.VolumesInUse) > 0 {
			return fmt.Errorf("%s still has the volume", late.Name)
		}
		return err
	})
	must(t, late.Kill())
	s.kubectl(t, "delete", "node", late.Name)
	s.kubectl(t, "delete", "pods", "-A", "--force", "--field-selector=spec.nodeName="+late.Name)
}

// snapshot takes a snapshot of a claim, and returns it as the source for a new claim.
func (s *suite) snapshot(t *testing.T, name, claim string) string {
	t.Helper()
	return s.snapshotOfClass(t, name, claim, "null")
}

func (s *suite) snapshotOfClass(t *testing.T, name, claim, class string) string {
	t.Helper()
	s.createManifest(t, `{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: `+name+`},
		spec: {volumeSnapshotClassName: `+class+`, source: {persistentVolumeClaimName: `+claim+`}}}`)
	s.kubectl(t, "wait", "volumesnapshot/"+name, "--for=jsonpath={.status.readyToUse}=true", "--timeout="+patience.String())
	return "{apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: " + name + "}"
}

func (s *suite) snapshotAndClone(t *testing.T) {
	s.run(t, pod{Name: "source", Claim: "source"}, claim{Name: "source"})
	s.shell(t, "source", "echo first >/data/file; sync -f /data")
	first := s.snapshot(t, "first", "source")
	s.shell(t, "source", "echo second >/data/file; sync -f /data")

	s.create(t, claim{Name: "clone", Source: "{kind: PersistentVolumeClaim, name: source}"}, pod{Name: "clone", Claim: "clone"})
	s.run(t, pod{Name: "restored", Claim: "restored"}, claim{Name: "restored", Source: first})
	s.awaitPod(t, "default", "clone")
	s.expectOutput(t, "restored", "cat /data/file", "first")
	s.expectOutput(t, "clone", "cat /data/file", "second")
	s.kubectl(t, "delete", "volumesnapshot/first", "--timeout="+patience.String())
}

func (s *suite) growth(t *testing.T) {
	s.run(t, pod{Name: "growing", Claim: "growing"}, claim{Name: "growing", Class: "xfs"})
	s.kubectl(t, "patch", "pvc/growing", "-p", `{"spec": {"resources": {"requests": {"storage": "1Gi"}}}}`)
	eventually(t, func() error {
		// Any change to the pod makes the kubelet look now, rather than within a minute.
		s.kubectl(t, "annotate", "--overwrite", "pod/growing", "e2e/poked="+time.Now().Format(time.RFC3339))
		_, err := s.Kubectl("", "wait", "pvc/growing", "--for=jsonpath={.status.capacity.storage}=1Gi", "--timeout=3s")
		return err
	})
	if size, err := strconv.Atoi(s.shell(t, "growing", "df -m /data | awk 'END {print $2}'")); err != nil || size < 900 {
		t.Errorf("the filesystem has %d MiB (%v), not about 1024", size, err)
	}
}

func (s *suite) rawBlock(t *testing.T) {
	s.run(t, pod{Name: "block-1", Claim: "block", Node: "node-1", Block: true}, claim{Name: "block", Block: true})
	s.expectOutput(t, "block-1", "printf raw | dd of=/data conv=fsync 2>/dev/null; blockdev --getsize64 /data", strconv.Itoa(320<<20))
	s.kubectl(t, "delete", "pod", "block-1")
	s.run(t, pod{Name: "block-2", Claim: "block", Node: "node-3", Block: true})
	s.expectOutput(t, "block-2", "head -c 3 /data", "raw")
}

func (s *suite) topology(t *testing.T) {
	for class, at := range map[string]struct{ home, away string }{"zonal": {"node-3", "node-2"}, "pinned": {"node-1", "node-2"}} {
		s.run(t, pod{Name: class, Claim: class, Node: at.home}, claim{Name: class, Class: class})
		s.create(t, pod{Name: class + "-away", Claim: class, Node: at.away}, pod{Name: class + "-free", Claim: class})
		s.awaitEvent(t, "Pod/"+class+"-away", "FailedScheduling", "PersistentVolume's node affinity")
		if node := s.awaitPod(t, "default", class+"-free").Spec.NodeName; node != at.home {
			t.Errorf("a pod on the %s claim runs on %s, not on %s", class, node, at.home)
		}
	}
}

func (s *suite) expectPending(t *testing.T, name string) {
	t.Helper()
	if phase := s.pod(t, name).Status.Phase; phase != corev1.PodPending {
		t.Errorf("pod %s is %s", name, phase)
	}
}

func (s *suite) onePod(t *testing.T) {
	s.run(t, pod{Name: "only", Claim: "once"}, claim{Name: "once", Access: "ReadWriteOncePod"})
	s.create(t, pod{Name: "another", Claim: "once"})
	s.awaitEvent(t, "Pod/another", "VolumeHeld", "still being used by", "delete pod only")
	s.expectPending(t, "another")
}

// exclusiveClass has the driver refuse what Kubernetes allows: a second pod on the holder's node.
func (s *suite) exclusiveClass(t *testing.T) {
	node := s.run(t, pod{Name: "first", Claim: "exclusive"}, claim{Name: "exclusive", Class: "palisade-exclusive"})
	s.create(t, pod{Name: "second", Claim: "exclusive", Node: node})
	s.awaitEvent(t, "Pod/second", "FailedMount", `still being used by node "`+node+`"`, "default/first")
	for _, object := range []string{"PersistentVolumeClaim/exclusive", "Node/" + node} {
		s.awaitEvent(t, object, "Refused", `(claim default/exclusive) is still being used by node "`+node+`"`)
	}
	s.expectPending(t, "second")
	s.kubectl(t, "delete", "pod", "first")
	s.awaitPod(t, "default", "second")
}

// commands runs the operator's commands in the controller's pod, and brings a deleted claim back with them.
func (s *suite) commands(t *testing.T) {
	node := s.run(t, pod{Name: "regretted", Claim: "regretted"}, claim{Name: "regretted", Class: "retained"})
	s.shell(t, "regretted", "echo kept >/data/file")
	s.expectPalisade(t, "status", true, "default/regretted", node)
	s.expectPalisade(t, "who default/regretted", true, "holder "+node+" ")

	name := s.kubectl(t, "get", "pvc/regretted", "-o", "jsonpath={.spec.volumeName}")
	s.kubectl(t, "delete", "pod/regretted", "pvc/regretted")
	s.kubectl(t, "wait", "pv/"+name, "--for=delete", "--timeout="+patience.String())
	pv, err := s.palisade("undelete", "default/regretted", "--yes", "--storage-class=retained")
	must(t, err)
	_, err = s.Kubectl(pv, "create", "--validate=strict", "-f", "-")
	must(t, err)
	s.run(t, pod{Name: "regretted", Claim: "regretted"}, claim{Name: "regretted", Class: "retained"})
	s.expectOutput(t, "regretted", "cat /data/file", "kept")
	s.kubectl(t, "patch", "pv/"+name, "-p", `{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}`)
}
