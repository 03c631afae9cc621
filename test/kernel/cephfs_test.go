package kernel

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

// Linux 5.10 does not show a CephFS client's address, so its mounts could not be fenced.
func TestTheOldestKernelMountsCephFSWithFuse(t *testing.T) {
	env := h.Start(t, func(o *lab.Options) {
		o.Nodes, o.Kernels, o.Mounter, o.AESKeys, o.CephFS = 1, []string{oldKernel}, lab.KRBD, true, true
		o.NodeArgs = []string{"--mounter=auto"}
	})
	const node = "node-1"
	pod := env.Create(t, h.Claim{}.OnCephFS()).Attach(node)
	pod.Want(0, pod.Fill(0))
	if kind, err := pod.Node.Run(h.Context(t), "findmnt", "--noheadings", "--output=FSTYPE", pod.Path); kind != "fuse.ceph-fuse\n" {
		t.Errorf("the pod has %q, %v", kind, err)
	}
	insisting := env.Create(t, h.Claim{Parameters: map[string]string{"mounter": "kernel"}}.OnCephFS())
	h.Must(t, insisting.Publish(node))
	h.WantCode(t, insisting.Stage(node), codes.FailedPrecondition, "mounter kernel", "Linux 5.11")
}
