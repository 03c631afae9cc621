//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestManifestsAreGeneratedFromTheChart(t *testing.T) {
	generated, err := exec.Command("../../deploy/manifests/generate").Output()
	must(t, err)
	stored, err := os.ReadFile("../../deploy/manifests/palisade.yaml")
	must(t, err)
	if string(generated) != string(stored) {
		t.Error(`deploy/manifests/palisade.yaml is out of date: run "make manifests"`)
	}
}

// three is a lab Ceph on three nodes.
const three = "--set=lab.enabled=true,lab.nodes[0].name=a,lab.nodes[1].name=b,lab.nodes[2].name=c"

func TestChartRendersTheLabTheSameTwice(t *testing.T) {
	for _, values := range []string{three + ",lab.local=true", "--set=lab.enabled=true,lab.node=n"} {
		render := func() string {
			out, err := exec.Command(filepath.Join(cacheDir(t), "kubernetes", "bin", "helm"), "template", chart, values).Output()
			must(t, err)
			return string(out)
		}
		if first := render(); first != render() || strings.Contains(first, "kind: Secret") {
			t.Errorf("with %s the chart renders differently each time, or has a key:\n%s", values, first)
		}
	}
}

func TestChartValues(t *testing.T) {
	const monitors, values = " --set=ceph.monitors={192.0.2.1:6789}", "--values=../../deploy/values/"
	const snapshots, metadata = "--api-versions=snapshot.storage.k8s.io/v1", " --set=snapshotMetadata.enabled=true"
	const lab = "--set=lab.enabled=true,lab.node=n,lab.address=192.0.2.1"
	for _, test := range []struct {
		arguments, want string
		refused         bool
	}{
		{values + "openshift.yaml" + monitors, `{"runAsNonRoot":true,"seccompProfile"`, false},
		{values + "k3s.yaml --set=node.kubeletDir=/k" + monitors, "--registration-dir=/k/plugins_registry", false},
		{values + "talos.yaml" + monitors, "kind: DaemonSet", false},
		{values + "kind.yaml --set=lab.node=n,lab.address=192.0.2.1", `"monitors":["192.0.2.1:6789"]`, false},
		{values + "microk8s.yaml" + monitors, "-dir=/var/snap/microk8s/common/var/lib/kubelet/plugins_registry", false},
		{values + "k0s.yaml" + monitors, "--registration-dir=/var/lib/k0s/kubelet/plugins_registry", false},
		{values + "rke2.yaml" + monitors, "--registration-dir=/var/lib/kubelet/plugins_registry", false},
		{"--set=node.kubeletDir=/k/" + monitors, "--registration-dir=/k/plugins_registry", false},
		{values + "openshift.yaml" + monitors, "seLinuxMount: true", false},
		{values + "openshift.yaml" + monitors, "{name: sys, mountPath: /sys}", false},
		{monitors, "seLinuxMount: false", false},
		{values + "rook.yaml", "key: csi-cluster-config-json", false},
		{values + "rook.yaml", "name: ceph-csi-config", false},
		{values + "rook.yaml", `"resources":["secrets"]`, false},
		{"--set=ceph.configMap.name=own,ceph.configMap.key=k", "items: [{key: k, path: config.json}]", false},
		// With --reuse-values, the values that the earlier chart lacked are absent.
		{"--set=test=null,ceph.moveStateFrom=null" + monitors, "--timeout=210s", false},
		{values + "rook.yaml " + values + "replace-rook.yaml", "--driver-name=rook-ceph.rbd.csi.ceph.com", false},
		{"--set=snapshots.enabled=true" + monitors, "kind: VolumeSnapshotClass", false},
		{snapshots + monitors, "CSIVolumeGroupSnapshot=false", false},
		{snapshots + " --api-versions=groupsnapshot.storage.k8s.io/v1" + monitors, "kind: VolumeGroupSnapshotClass", false},
		{snapshots + metadata + monitors, "type: kubernetes.io/tls", false},
		{snapshots + metadata + ",snapshotMetadata.tlsSecret=own" + monitors, "set both of", true},
		{metadata + monitors, "needs snapshots", true},
		{"--api-versions=monitoring.coreos.com/v1" + monitors, "alert: PalisadeNodeSilent", false},
		{"--api-versions=monitoring.coreos.com/v1" + monitors, "grafana_dashboard: \"1\"\ndata:\n  palisade.json: |", false},
		{"--set=monitoring.dashboard=true" + monitors, "palisade_volume_bytes_total", false},
		{snapshots + monitors, `snapshot.storage.kubernetes.io/is-default-class: "true"`, false},
		{snapshots + " --set=snapshots.default=false" + monitors, "name: palisade\ndriver:", false},
		{snapshots + " --set=snapshots.schedules=null" + monitors, "name: palisade-schedules", false},
		{"--set=node.trimEvery=never" + monitors, "--trim-every=never", false},
		{"--set=node.trimEvery=false" + monitors, "--trim-every=false", false},
		{"--set=node.trimEvery=null" + monitors, "--mounter=auto\n            - --domain-labels", false},
		{"--set=node.trimEvery=1h30m" + monitors, "--trim-every=1h30m", false},
		{"--set=image.tag=" + monitors, "localhost/palisade:dev", false},
		{"--set=node.trimEvery=7" + monitors, "/node/trimEvery", true},
		{"", "set exactly one of", true},
		{"--set=lab.enabled=true" + monitors, "set lab.nodes, or lab.node", true},
		{"--set=lab.enabled=true,lab.node=n", "name: palisade-lab-cluster", false},
		{three, "minAvailable: 2", false},
		{three + ",lab.nodes[3].name=d,lab.nodes[3].retire=true", "minAvailable: 3", false},
		{three + ",lab.nodes[0].size=2Ti", `"fileGiB": 2048`, false},
		{three + ",lab.nodes[0].size=200GB", `"fileGiB": 200`, false},
		{three + ",lab.nodes[0].name=ip-10-0-0-1.eu-central-1.compute.internal", "palisade-lab-ceph-ip-10-0-0-1-eu-central-1-co-", false},
		{three + ",lab.local=true", "pinTo: hostname\n  poolPrefix: local-", false},
		{three + ",lab.local=true", "storageCapacity: true", false},
		{three + ",lab.local=true,domainLabels={zone}", "needs kubernetes.io/hostname", true},
		{three + ",lab.nodes[1].name=a", "has a twice", true},
		{three + ",lab.nodes[1].device=/dev/sdb", "'device' not allowed", true},
		{three + ",lab.nodes[1].devices={sdb}", "/lab/nodes/1/devices/0", true},
		{three + ",lab.nodes[1].devices={/dev/sdb},lab.nodes[1].size=9G", "also a size", true},
		{three + ",lab.nodes[1].address=10.0.0.256", "/lab/nodes/1/address", true},
		{three + ",lab.device=/dev/sdb", "lacks /dev/sdb: add it there, or empty lab.device", true},
		{three + ",lab.node=a,lab.device=/dev/sdb,lab.nodes[0].devices={/dev/sdb}", "kind: StatefulSet", false},
		{"--set=lab.enabled=true,lab.nodes[0].name=a,lab.nodes[0].retire=true", "nowhere to go", true},
		{lab + ",lab.nodes=null,lab.local=null,lab.keyType=null,lab.tolerations=null", `"keyType": "aes"`, false},
		{lab + ",lab.key=AQ" + strings.Repeat("A", 11) + "BAA" + strings.Repeat("A", 22) + "==", "kind: Secret", false},
		{lab + ",lab.key=Ag" + strings.Repeat("A", 11) + "CAA" + strings.Repeat("A", 43) + "=", "kind: Secret", false},
		{lab + ",lab.key=" + strings.Repeat("x", 38) + "==", "/lab/key", true},
		{"--set=node.mounter=nbd" + monitors, "/node/mounter", true},
		{monitors, "--failover-after=15s", false},
		{monitors, "renew-deadline=9s\n            - --feature-gates=ReleaseLeaderElectionOnExit=true", false},
		// An older sidecar would not start with a gate that it does not know.
		{"--set=sidecars.attacher=example/csi-attacher:v4.9.0" + monitors, "renew-deadline=9s\n          securityContext", false},
		{"--set=failover.afterSeconds=30" + monitors, "--failover-after=30s", false},
		{"--set=failover.afterSeconds=1" + monitors, "/failover/afterSeconds", true},
		{lab, "--shared-filesystem=shared", false},
		{lab + ",ceph.filesystem=null,ceph.cephfsSecrets=null", `PALISADE_SHARED_FILESYSTEM, value: "shared"`, false},
		{monitors, "--failover-after=15s\n            - --kubernetes", false},
		{"--set=ceph.filesystem=myfs" + monitors, "--shared-filesystem=myfs", false},
		{"--set=ceph.filesystem=a/b" + monitors, "/ceph/filesystem", true},
		{"--set=storageClasses.parameters.fsName=myfs" + monitors, "fsName: myfs\nreclaimPolicy", false},
		{values + "rook.yaml", `"rook-csi-cephfs-provisioner", optional: true`, false},
		{values + "rook.yaml", `"rook-csi-cephfs-node", optional: true`, false},
		{monitors, "--http-address=[$(NODE_ADDRESS)]:9819", false},
		{"--set=ceph.nodeSecret=a/b" + monitors, "/ceph/nodeSecret", true},
		{"--set=encryption=null" + monitors, "kind: DaemonSet", false},
		{lab + ",encryption.secret=words", "node-stage-secret-name: words", false},
		{lab + ",encryption.secret=words", "name: palisade-encrypted\nprovisioner", false},
		{lab + ",encryption.secret=words", `resourceNames: ["words"]`, false},
		{lab + ",encryption.kmsID=v,encryption.kms.v.encryptionKMSType=vault-transit", "encryptionKMSID: v", false},
		{lab + ",encryption.secret=words,encryption.className=palisade", "the name of another class", true},
		{lab + ",encryption.kmsID=v", "encryption.kms has no such entry", true},
		{lab + ",encryption.kms.v.encryptionKMSType=vaulttokens", "/encryption/kms/v/encryptionKMSType", true},
		{"--set=failovr.enabled=false" + monitors, "failovr", true},
	} {
		arguments := append([]string{"template", "palisade", chart}, strings.Fields(test.arguments)...)
		out, err := exec.Command(filepath.Join(cacheDir(t), "kubernetes", "bin", "helm"), arguments...).CombinedOutput()
		if (err != nil) != test.refused || !strings.Contains(string(out), test.want) {
			t.Errorf("helm template %s: want %q and refused = %t, got %v: %.500s", test.arguments, test.want, test.refused, err, out)
		}
	}
}

func TestNotesSayWhatToDoNext(t *testing.T) {
	for arguments, wantsSecrets := range map[string]bool{
		"--set=ceph.monitors={192.0.2.1:6789}":   true,
		"--values=../../deploy/values/rook.yaml": false,
	} {
		helm := filepath.Join(cacheDir(t), "kubernetes", "bin", "helm")
		out, err := exec.Command(helm, "install", "palisade", chart, "--dry-run=client", arguments).CombinedOutput()
		_, notes, _ := strings.Cut(string(out), "\nNOTES:")
		namesValue := strings.Contains(notes, "rbac.readSecrets=true")
		if err != nil || !strings.Contains(notes, "helm test palisade") || namesValue != wantsSecrets {
			t.Errorf("helm install %s: %v, with the notes %q", arguments, err, notes)
		}
	}
}
