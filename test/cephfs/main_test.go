// Package cephfs tests shared volumes on a real CephFS, with real mounts: ceph-fuse, or with krbd the kernel's client.
//
// The tests share one lab. Those that break a daemon or a node take turns, and the others then run side by side.
package cephfs

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

const nodeA, nodeB = "node-1", "node-2"

var env *harness.Env

func TestMain(m *testing.M) {
	flag.Parse()
	if err := flag.Set("test.parallel", "4"); err != nil { // they mostly wait
		panic(err)
	}
	os.Exit(harness.Main(m, &env, func(options *lab.Options) {
		options.Nodes, options.Controllers, options.CephFS = 2, 2, true
	}))
}

// shared is a ReadWriteMany claim of a CephFS class.
func shared() harness.Claim { return harness.Claim{}.OnCephFS() }

func withClass(parameters map[string]string) harness.Claim {
	return harness.Claim{Parameters: parameters}.OnCephFS()
}

func withMode(mode csi.VolumeCapability_AccessMode_Mode) harness.Claim {
	return harness.Claim{Capability: harness.Filesystem(mode, "ext4")}.OnCephFS()
}

func onKernel() bool { return env.Options.Mounter == lab.KRBD }

// run runs a command on a pod's node, and returns its output.
func run(t *testing.T, pod *harness.Pod, argv ...string) string {
	t.Helper()
	output, err := pod.Node.Run(harness.Context(t), argv...)
	harness.Must(t, err)
	return strings.TrimSpace(output)
}

// clientOn returns the address of the volume's client on a node, as its record has it.
func clientOn(t *testing.T, v *harness.Volume, node string) string {
	t.Helper()
	holder := v.Record().Holder(node, v.ID())
	if holder == nil || holder.Client == nil {
		t.Fatalf("the record has no client on %s: %+v", node, holder)
	}
	return string(holder.Client.Address)
}

func wantFenced(t *testing.T, client string, want bool) {
	t.Helper()
	if _, listed := env.Blocklist(t)[client]; listed != want {
		t.Fatalf("client %s is on the blocklist: %t, want %t", client, listed, want)
	}
}

// hasSession asks the MDS itself.
func hasSession(t *testing.T, client string) bool {
	t.Helper()
	sessions := harness.Query[[]struct{ Inst string }](t, env, "ceph", "tell", "mds."+lab.Filesystem+":0", "session", "ls")
	return slices.ContainsFunc(sessions, func(s struct{ Inst string }) bool { return strings.HasSuffix(s.Inst, client) })
}

// create is env.Create for a copy, whose call is repeated while the manager is at work, as the provisioner would.
func create(t *testing.T, claim harness.Claim) (v *harness.Volume) {
	t.Helper()
	claim.Name = cmp.Or(claim.Name, harness.Name("pvc"))
	harness.Eventually(t, "the copy", func() (err error) {
		if v, err = env.TryCreate(t, claim); status.Code(err) != codes.Aborted {
			harness.Must(t, err)
		}
		return err
	})
	return v
}

// snapshotsOf lists the names of the subvolume's snapshots in Ceph.
func snapshotsOf(t *testing.T, v *harness.Volume) []struct{ Name string } {
	t.Helper()
	return harness.Query[[]struct{ Name string }](t, env,
		"ceph", "fs", "subvolume", "snapshot", "ls", lab.Filesystem, path.Base(v.Image()), "csi")
}

func awaitSnapshots(t *testing.T, v *harness.Volume, want int) {
	t.Helper()
	harness.Eventually(t, "snapshots to be removed", func() error {
		if inCeph, recorded := snapshotsOf(t, v), v.Record().Snapshots; len(inCeph) != want || len(recorded) != want {
			return fmt.Errorf("Ceph has %v and the record %v, want %d", inCeph, recorded, want)
		}
		return nil
	})
}
