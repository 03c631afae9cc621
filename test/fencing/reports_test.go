package fencing

import (
	"bytes"
	"fmt"
	"maps"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// These five failures of other RBD drivers are why Palisade exists.

// Two pods on one node wrote to one image, because its lock was per host.
func TestSecondPodOnOneNodeIsRefused(t *testing.T) {
	node := borrowNode(t)
	perPod := claimOf(ext4, harness.RWO)
	perPod.Parameters = map[string]string{"exclusivity": "pod"}
	held := map[string]inUse{}
	for name, claim := range map[string]harness.Claim{
		"ReadWriteOncePod":   claimOf(ext4, harness.RWOP),
		"SINGLE_NODE_WRITER": claimOf(block, csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER),
		"exclusivity: pod":   perPod,
	} {
		v := env.Create(t, claim)
		wantNoLock(t, v)
		held[name] = use(t, v, node)
		wantInUse(t, v.NodePublish(node, "second"), v, node, held[name].client, held[name].pod.Path)
	}

	env.Break(t, lab.Restart, node)
	for name, first := range held {
		t.Log("after a restart of the plugin:", name)
		wantInUse(t, first.NodePublish(node, "second"), first.Volume, node, first.client)
		if _, err := env.Node(node).Stat(harness.Context(t), first.TargetPath(node, "second")); err == nil {
			t.Fatal("the refused pod has a target")
		}
		first.wantWorking(t)
		if locks := first.Locks(); len(locks) != 1 || locks[0].Address != first.client {
			t.Fatalf("rbd lock ls shows %+v, want one lock, of %s", locks, first.client)
		}

		harness.Must(t, first.NodeUnpublish(node, first.pod.Name))
		harness.Must(t, first.NodePublish(node, "second"))
		second := first.Pod(node, "second")
		second.Want(0, first.data)
		second.Detach()
		if locks := first.Locks(); len(locks) != 0 {
			t.Fatalf("rbd lock ls shows %+v after the detach", locks)
		}
		wantNotFenced(t, first.client)
	}

	// Plain ReadWriteOnce is one node: its pods share one mapping.
	shared := use(t, create(t, ext4), node)
	harness.Must(t, shared.NodePublish(node, "second"))
	shared.Pod(node, "second").Want(0, shared.data)
	shared.wantWorking(t)
}

// A kubelet stopped while its pod kept writing, and the replacement pod failed for ever with "is still being used".
func TestVolumeLeavesNodeWhoseKubeletStopped(t *testing.T) {
	node := borrowNode(t)
	old, bystander := use(t, create(t, ext4), node), use(t, create(t, ext4), node)
	oldWriter, bystanderWriter := startWriter(t, old.pod), startWriter(t, bystander.pod)
	harness.Must(t, env.StopDriver(harness.Context(t), node))

	started := time.Now()
	err := old.Publish(steadyA)
	t.Log("the refusal took", time.Since(started))
	wantInUse(t, err, old.Volume, node, old.client)
	oldWriter.awaitProgress(t)

	started = time.Now()
	harness.Must(t, old.Unpublish(node))
	pod := old.Attach(steadyA)
	t.Log("the fence and the staging elsewhere took", time.Since(started))
	oldWriter.wantFailure(t)
	oldWriter.wantKept(t, pod)
	pod.Want(0, old.data)
	wantFenced(t, old.Volume, old.client)
	wantInLedger(t, old.Volume, old.client, node)
	lockHolder(t, old.Volume, steadyA)
	newer := pod.Fill(0)

	// The node rejoins without a reboot.
	env.Break(t, lab.Restart, node)
	harness.WantCode(t, old.Stage(node), codes.FailedPrecondition, fmt.Sprintf("still being used by node %q", steadyA))
	old.pod.Detach()
	pod.Detach()
	back := old.Attach(node)
	back.Want(0, newer)
	back.Want(1, back.Fill(1))
	bystanderWriter.stop(t)
	bystander.wantWorking(t)
}

// Pods must land where their volume is.
func TestPodsLandWhereTheirVolumeIs(t *testing.T) {
	takeTurn(t)
	const prefix = "topology.palisade.rbd.csi/"
	topologyOf := func(node, zone string) *csi.Topology {
		info, err := env.NodeService(node).NodeGetInfo(harness.Context(t), &csi.NodeGetInfoRequest{})
		harness.Must(t, err)
		want := map[string]string{prefix + "ceph": "true", prefix + "zone": zone, prefix + "hostname": node}
		if !maps.Equal(info.GetAccessibleTopology().GetSegments(), want) {
			t.Fatalf("%s reports %v, want %v", node, info, want)
		}
		return info.GetAccessibleTopology()
	}
	a, b := topologyOf(steadyA, "a"), topologyOf(steadyB, "b")
	poolIn := func(zone string) string {
		return fmt.Sprintf(`{"poolName":"rbd-%s","domainSegments":[{"domainLabel":"zone","value":%[1]q}]}`, zone)
	}
	bothPools := map[string]string{"pool": "", "topologyConstrainedPools": "[" + poolIn("a") + "," + poolIn("b") + "]"}
	onlyPoolA := map[string]string{"pool": "", "topologyConstrainedPools": "[" + poolIn("a") + "]"}

	for _, c := range []struct {
		name                string
		parameters          map[string]string
		pool, domain, value string
		inside, outside     string
	}{
		{"any node", nil, "rbd", "ceph", "true", steadyA, ""},
		{"pool of the preferred zone", bothPools, "rbd-b", "zone", "b", steadyB, steadyA},
		{"pool of a requisite zone", onlyPoolA, "rbd-a", "zone", "a", steadyA, steadyB},
		{"pinned to a zone", map[string]string{"pinTo": "zone"}, "rbd", "zone", "b", steadyB, steadyA},
		{"pinned to a host", map[string]string{"pinTo": "hostname"}, "rbd", "hostname", steadyB, steadyB, steadyA},
	} {
		t.Run(c.name, func(t *testing.T) {
			claim := claimOf(block, harness.RWO)
			claim.Parameters = c.parameters
			claim.Topology = &csi.TopologyRequirement{Preferred: []*csi.Topology{b}, Requisite: []*csi.Topology{a, b}}
			v := env.Create(t, claim)
			got := v.GetAccessibleTopology()
			if len(got) != 1 || !maps.Equal(got[0].GetSegments(), map[string]string{prefix + c.domain: c.value}) || v.GetVolumeContext()["pool"] != c.pool {
				t.Fatalf("got %v, want it in pool %s and %s=%s", v.Volume, c.pool, c.domain, c.value)
			}
			if c.outside != "" {
				harness.WantCode(t, v.Publish(c.outside), codes.FailedPrecondition, c.domain+"="+c.value, c.outside)
				wantHolders(t, v)
			}
			if data := v.Attach(c.inside).Fill(0); !bytes.Equal(readImage(t, v, 0, len(data)), data) {
				t.Fatalf("the pod's data is not in %s", v.Image())
			}
		})
	}

	_, err := env.TryCreate(t, harness.Claim{Parameters: onlyPoolA, Topology: &csi.TopologyRequirement{Requisite: []*csi.Topology{b}}})
	harness.WantCode(t, err, codes.ResourceExhausted, "zone=b", "pool rbd-a in {zone=a}")
}

// A controller in a container failed because it looked for a node's mount helper, so volumes were never wiped for reuse.
func TestControllerNeedsNoHostAndVolumesStartEmpty(t *testing.T) {
	takeTurn(t)
	t.Run("the controller of this suite has no privilege and no PATH", func(t *testing.T) {
		process := fmt.Sprintf("/proc/%d/", pidBehind(t, env.Socket(lab.Controller)))
		for file, want := range map[string][]string{
			"status":  {"Uid:\t65534\t65534", "CapEff:\t0000000000000000"},
			"environ": {"\x00PATH=\x00"},
		} {
			content, err := os.ReadFile(process + file)
			harness.Must(t, err)
			for _, phrase := range want {
				if !strings.Contains("\x00"+string(content), phrase) {
					t.Errorf("%s lacks %q: %q", process+file, phrase, content)
				}
			}
		}
	})

	t.Run("a node that lacks a tool names it", func(t *testing.T) {
		bare := harness.Name("bare")
		env.Extra(t, lab.Driver{Name: bare, Node: true, Env: []string{"PATH=" + t.TempDir()}})
		v := createBlank(t, ext4)
		harness.Must(t, v.Publish(bare))
		lacking := []string{"mkfs.ext4", "e2fsprogs"}
		if isEncrypted(v) {
			lacking = []string{"cryptsetup-bin"}
		}
		harness.WantCode(t, v.Stage(bare), codes.FailedPrecondition, lacking...)
		wantNoLock(t, v)
		harness.Must(t, v.Unpublish(bare))
		use(t, v, steadyA).wantWorking(t)
	})

	t.Run("a new volume of the same name is empty", func(t *testing.T) {
		claim := claimOf(block, harness.RWO)
		claim.Name = harness.Name("pvc")
		first := env.Create(t, claim)
		empty := checksum(t, first)
		old := use(t, first, steadyA)
		// The old mapping lives on, fenced, while its name passes to the new volume.
		harness.Must(t, first.Unpublish(steadyA))
		harness.Must(t, first.Delete())

		second := env.Create(t, claim)
		if second.ID() == first.ID() || second.Image() != first.Image() {
			t.Fatalf("got %v after %v, want the same image name under another id", second.Volume, first.Volume)
		}
		pod := second.Attach(steadyA)
		wantNoWrite(t, old.pod)
		if !isEncrypted(second) { // dm-crypt makes noise of zeroes
			pod.Want(0, make([]byte, len(old.data)))
		}
		wantChecksum(t, second, empty)

		data := pod.Fill(0)
		old.pod.Detach()
		harness.Must(t, first.Delete())
		harness.WantCode(t, first.Publish(steadyB), codes.NotFound)
		pod.Want(0, data)
	})
}

func pidBehind(t *testing.T, socket string) int32 {
	t.Helper()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket, Net: "unix"})
	harness.Must(t, err)
	defer conn.Close()
	file, err := conn.File()
	harness.Must(t, err)
	defer file.Close()
	peer, err := unix.GetsockoptUcred(int(file.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
	harness.Must(t, err)
	return peer.Pid
}

// Work stalled because a retired node was missing from a cache.
func TestRetiredNodeBlocksNothing(t *testing.T) {
	node := borrowNode(t)
	moved, deleted := use(t, create(t, block), node), use(t, create(t, block), node)
	harness.Must(t, env.StopDriver(harness.Context(t), node))
	harness.Must(t, openPool(t, adminConn(t), "rbd").RmOmapKeys("palisade.nodes", []string{node}))
	// This controller has never heard of the node.
	fresh := startImpatientController(t)

	t.Log("a deleted node")
	harness.Must(t, moved.Via(fresh).Unpublish(node))
	moved = moved.moveTo(t, steadyA)
	harness.Must(t, deleted.Via(fresh).Unpublish(node))
	wantFenced(t, deleted.Volume, deleted.client)
	harness.Must(t, deleted.Via(fresh).Delete())
	claim := claimOf(block, harness.RWO)
	claim.Controller = fresh
	claim.Topology = &csi.TopologyRequirement{Preferred: []*csi.Topology{{Segments: map[string]string{"topology.palisade.rbd.csi/hostname": node}}}}
	made := env.Create(t, claim)

	t.Log("an unknown node")
	harness.WantCode(t, made.Publish("never-seen"), codes.NotFound, "never-seen")
	harness.Must(t, moved.Via(fresh).Unpublish("never-seen"))
	moved.wantWorking(t)

	t.Log("a renamed node, for whose old name no unpublish ever comes")
	machine := harness.Name("machine")
	env.Extra(t, lab.Driver{Name: machine, Node: true})
	harness.Must(t, made.Publish(machine))
	harness.Must(t, env.StopDriver(harness.Context(t), machine))
	env.Extra(t, lab.Driver{Name: machine, Node: true, Args: []string{"--node-id=" + machine + "-renamed"}})
	harness.Eventually(t, "the delete to take the volume over", made.Delete)

	env.Break(t, lab.Restart, node)
}
