package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// NewNode defines the next node, whose kubelet will register with the given labels ("a=b,c=d").
func (c *Cluster) NewNode(labels string) *Host {
	number := len(c.hosts)
	h := c.newHost(nodeName(number), number)
	h.services = []service{
		{"containerd", []string{"containerd", "--config=/var/lib/containerd.toml"}},
		{"kubelet", []string{"kubelet", "--config=/var/lib/kubelet.yaml", "--kubeconfig=" + c.path(h.Name+".conf"),
			"--node-ip=" + h.Address, "--node-labels=" + labels, "--housekeeping-interval=1m"}},
		// A limit of 0 leaves the real machine's conntrack settings alone.
		{"kube-proxy", []string{"kube-proxy", "--kubeconfig=" + c.Kubeconfig(), "--proxy-mode=nftables",
			"--conntrack-max-per-core=0", "--oom-score-adj=0", "--cluster-cidr=10.78.0.0/16"}},
	}
	return h
}

// Join boots a node for the first time, loads images into it, and waits until it is Ready.
func (h *Host) Join(images ...string) error {
	if err := h.load(images); err != nil {
		return err
	}
	return h.awaitReady()
}

func (h *Host) load(images []string) error {
	var files unix.Rlimit
	err := errors.Join(
		unix.Getrlimit(unix.RLIMIT_NOFILE, &files),
		os.MkdirAll(h.Path("/var/lib/cni.d"), 0o755),
		os.WriteFile(h.Path("/var/lib/cni.d/pods.conflist"), fmt.Appendf(nil, cniConfig, podNetwork(h.number)), 0o600),
		os.WriteFile(h.Path("/var/lib/containerd.toml"), fmt.Appendf(nil, containerdConfig, Registry), 0o600),
		os.WriteFile(h.Path("/var/lib/kubelet.yaml"), fmt.Appendf(nil, kubeletConfig, h.cluster.path("crt"), files.Max), 0o600),
	)
	if err != nil {
		return err
	}
	if err := h.Boot(); err != nil {
		return err
	}
	if err := retry(func() error { _, err := h.Run("ctr", "version"); return err }); err != nil {
		return err
	}
	return h.Import(append([]string{"workload"}, images...)...)
}

// Import loads images that prepare.sh has built into the node's containerd.
func (h *Host) Import(images ...string) error {
	for _, image := range images {
		if _, err := h.Run("ctr", "--namespace=k8s.io", "images", "import", filepath.Join(h.cluster.cache, "images", image+".tar")); err != nil {
			return err
		}
	}
	return nil
}

func (h *Host) awaitReady() error {
	return retry(func() error {
		_, err := h.cluster.Kubectl("", "wait", "--for=condition=Ready", "node/"+h.Name)
		return err
	})
}

const cniConfig = `{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": %q}}]}`

const containerdConfig = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"] # it would create /opt/containerd
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/workload:e2e"
restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
disable_hugetlb_controller = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/var/lib/cni.d" }
registry.mirrors."%[1]s".endpoint = ["http://%[1]s"]
`

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: %q}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
enforceNodeAllocatable: [none]
evictionHard: {memory.available: "0%%", nodefs.available: "0%%", nodefs.inodesFree: "0%%", imagefs.available: "0%%"}
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
oomScoreAdj: 0
maxOpenFiles: %d
failSwapOn: false
resolvConf: ""
clusterDNS: [10.96.0.10] # nothing answers there, but without one every pod gets a warning
volumePluginDir: /run/flex # the default is on the real machine's disk
`
