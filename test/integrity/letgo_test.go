package integrity

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

// wantClosed ends the test unless the volume's only holder has unmounted, and closed its client.
func wantClosed(t *testing.T, pod *h.Pod) {
	t.Helper()
	v := pod.Volume
	if mounts := shell(t, pod, "cat /proc/mounts"); strings.Contains(mounts, v.StagingPath(pod.Node.Name)) {
		t.Fatal("the volume is still mounted")
	}
	if client, locks := v.Record().Holders[0].Client, v.Locks(); client != nil || len(locks) > 0 {
		t.Fatalf("the volume still has the client %v and the locks %v", client, locks)
	}
}

// unstageOnceCephAnswers repeats the call as a kubelet does: a node with no state waits only briefly for Ceph.
func unstageOnceCephAnswers(t *testing.T, v *h.Volume, node string) (answer error) {
	t.Helper()
	h.Eventually(t, "Ceph to answer the node", func() error {
		if answer = v.Unstage(node); status.Code(answer) == codes.Unavailable {
			return answer
		}
		return nil
	})
	return answer
}

func TestUnstageAfterTheStateWasLost(t *testing.T) {
	t.Parallel()
	for name, claim := range map[string]h.Claim{"filesystem": {}, "block": blockClaim()} {
		for loss, script := range map[string]string{"removed": `rm "$file"`, "cut short": `: >"$file"`} {
			t.Run(name+" "+loss, func(t *testing.T) {
				t.Parallel()
				v := env.Create(t, claim)
				pod := v.Attach(node1)
				data := pod.Fill(0)
				shell(t, pod, fmt.Sprintf(`file=$(grep -ls "$0" %s/boot-*/*.json || :); %s`, pod.Node.StateDir, script))

				refusal := unstageOnceCephAnswers(t, v, node1)
				h.WantCode(t, refusal, codes.FailedPrecondition, "still mounted at", filepath.Base(pod.Path))
				pod.Want(0, data)
				h.Must(t, errors.Join(v.NodeUnpublish(node1, pod.Name), unstageOnceCephAnswers(t, v, node1)))
				wantClosed(t, pod)
				v.Attach(node1).Want(0, data)
			})
		}
	}
}

func TestUnstageWithAnotherStateFolder(t *testing.T) {
	t.Parallel()
	name := h.Name("forgetful")
	first, second := t.TempDir(), t.TempDir()
	start := func(stateDir string) {
		env.Extra(t, lab.Driver{Name: name, Node: true, Args: []string{"--state-dir=" + stateDir}})
	}
	start(first)
	v := env.Create(t, h.Claim{})
	pod := v.Attach(name)
	// Only a clean unmount writes this out.
	data := h.Random(4096)
	h.Must(t, os.WriteFile(filepath.Join(pod.Path, "slot-0"), data, 0o600))
	h.Must(t, env.StopDriver(h.Context(t), name))
	start(second)
	pod.Detach()
	next := v.Attach(node2)
	next.Want(0, data)
	next.Detach()
}

func TestFullDiskKeepsNoVolumeOnItsNode(t *testing.T) {
	t.Parallel()
	disk, name := t.TempDir(), h.Name("full")
	h.Must(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { h.Must(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	env.Extra(t, lab.Driver{Name: name, Node: true, Args: []string{"--state-dir=" + disk}})
	v := env.Create(t, h.Claim{})
	pod := v.Attach(name)
	if err := os.WriteFile(filepath.Join(disk, "filler"), make([]byte, 2*h.MiB), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the disk gave %v", err)
	}
	h.Must(t, errors.Join(v.NodeUnpublish(name, pod.Name), v.Unstage(name)))
	if locks := v.Locks(); len(locks) > 0 {
		t.Errorf("the volume still has the locks %v", locks)
	}
}

func TestFrozenFilesystemIsThawed(t *testing.T) {
	t.Parallel()
	const freeze = `fsfreeze -f "$0"`
	forEachFilesystem(t, func(t *testing.T, filesystem string) {
		v := env.Create(t, h.Claim{Capability: h.Filesystem(h.RWO, filesystem)})
		pod := v.Attach(node3)
		data := pod.Fill(0)
		shell(t, pod, freeze)
		h.Must(t, errors.Join(v.NodeUnpublish(node3, pod.Name), v.Unstage(node3)))
		wantClosed(t, pod)

		// For the next pod, with no unstage between.
		shell(t, v.Attach(node3), freeze)
		h.Must(t, errors.Join(v.NodeUnpublish(node3, pod.Name), v.NodePublish(node3, pod.Name)))
		pod.Want(1, pod.Fill(1))

		// And after somebody has unmounted it by hand.
		shell(t, pod, freeze+`; umount "$0" `+v.StagingPath(node3))
		h.Must(t, errors.Join(v.NodeUnpublish(node3, pod.Name), v.Unstage(node3)))
		wantClosed(t, pod)
		v.Attach(node3).Want(0, data)
	})
}

func TestWriteLimitHoldsUpNoUnstage(t *testing.T) {
	t.Parallel()
	for name, fenced := range map[string]bool{"clean": false, "fenced": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// At this rate the dirty data would take four times a call's patience.
			v := env.Create(t, h.Claim{Size: 128 * h.MiB, Parameters: map[string]string{"maxWriteBps": "65536"}})
			pod := v.Attach(node1)
			data := pod.Fill(0)
			// The slow part is done off the volume: once writeback begins, the limit holds up the writer too.
			written := shell(t, pod, `source=$(mktemp); head -c 31457280 /dev/urandom >"$source"; cksum <"$source"
				cat "$source" >"$0/dirty"; rm "$source"`)
			if fenced {
				h.Must(t, v.Unpublish(node1))
			}
			pod.Detach()
			h.Must(t, v.Modify("maxWriteBps=max"))
			pod = v.Attach(node2)
			pod.Want(0, data)
			if !fenced && shell(t, pod, `cksum <"$0/dirty"`) != written {
				t.Error("the dirty data was not written out")
			}
		})
	}
}

func TestFencedMappingStaysDeadIfItsEntryIsLifted(t *testing.T) {
	t.Parallel()
	v := env.Create(t, h.Claim{Size: 16 * h.MiB, Capability: h.Block(h.RWX)})
	pod := v.Attach(node1)
	data := pod.Fill(0)
	device, _, err := pod.Open(0, os.O_WRONLY)
	h.Must(t, err)
	defer func() { _ = device.Close(h.Context(t)) }()
	const deviceNumber = `stat -L -c %t:%T "$0"`
	number := shell(t, pod, deviceNumber)
	client := string(v.Record().Holders[0].Client.Address)
	h.Must(t, v.Unpublish(node1))
	h.Eventually(t, "the node to end the mapping", func() error {
		for line := range strings.Lines(logOf(t, node1)) {
			if strings.Contains(line, "ended a mapping that was fenced") && strings.Contains(line, client) {
				return nil
			}
		}
		return errors.New("its log does not say so")
	})

	env.Run(t, "ceph", "osd", "blocklist", "rm", client)
	if _, err := device.WriteAt(h.Context(t), zeroes, 0); err == nil && device.Sync(h.Context(t)) == nil {
		t.Error("the fenced pod can write")
	}
	v.Attach(node2).Want(0, data)

	// A container has the device by its number. The kubelet keeps it open, as this test does.
	if next := env.Create(t, blockClaim()).Attach(node1); shell(t, next, deviceNumber) == number {
		t.Errorf("the fenced pod's device %s is now another volume", number)
	}
	h.Must(t, device.Close(h.Context(t)))
	pod.Detach()
	v.Attach(node1).Want(0, data)
}

// Not parallel: another test's mapper could end while it is looked at.
func TestMapperIsShieldedFromMemoryPressure(t *testing.T) {
	const capSysResource, memallocNoIO = 24, 0x80000
	claim := blockClaim()
	claim.Parameters = map[string]string{"mounter": lab.Fuse}
	pod := env.Create(t, claim).Attach(node1)
	pod.Fill(0)
	mappers, err := pod.Node.Mappers(h.Context(t))
	if err != nil || len(mappers) == 0 {
		t.Fatalf("the mappers are %v, %v", mappers, err)
	}
	proc := fmt.Sprint("/proc/", mappers[0].PID)
	capabilities, err := strconv.ParseUint(shell(t, pod, `awk '/^CapEff/ { print $2 }' `+proc+"/status"), 16, 64)
	h.Must(t, err)
	if capabilities&(1<<capSysResource) == 0 { // as on some hosts, and never in a guest
		if !strings.Contains(logOf(t, node1), "lacks CAP_SYS_RESOURCE, so its mappers") {
			t.Error("the plugin cannot shield its mappers, and does not say so")
		}
		return
	}
	if score := shell(t, pod, "cat "+proc+"/oom_score_adj"); score != "-1000" {
		t.Errorf("oom_score_adj is %s", score)
	}
	for stat := range strings.Lines(shell(t, pod, "cat "+proc+"/task/*/stat")) {
		flags, err := strconv.ParseUint(strings.Fields(stat[strings.LastIndexByte(stat, ')'):])[7], 10, 64)
		if err != nil || flags&memallocNoIO == 0 {
			t.Errorf("a thread is no IO_FLUSHER (%v): %s", err, stat)
		}
	}
}
