package fencing

import (
	"testing"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestPluginRestartUnderIOGivesNoError(t *testing.T) {
	node := borrowNode(t)
	var volumes []inUse
	var writers []*writer
	for _, form := range []string{block, ext4} {
		held := use(t, create(t, form), node)
		volumes, writers = append(volumes, held), append(writers, startWriter(t, held.pod))
	}
	for range 2 {
		harness.Must(t, env.StopDriver(harness.Context(t), node))
		for _, w := range writers {
			w.awaitProgress(t)
		}
		env.Break(t, lab.Restart, node)
		// A kubelet may repeat its calls, which must leave the mapping as it is.
		for _, held := range volumes {
			held.Attach(node)
		}
	}
	for i, held := range volumes {
		writers[i].stop(t)
		writers[i].wantKept(t, held.pod)
		held.wantWorking(t)
		// The new plugin closes the old one's mapping cleanly.
		held.pod.Detach()
		wantNoLock(t, held.Volume)
		wantNotFenced(t, held.client)
	}
}

// A killed mapper may have writes on their way, so its end is no clean detach.
func TestKilledMapperIsFenced(t *testing.T) {
	node := borrowNode(t)
	for _, next := range []string{"moved", "staged again"} {
		t.Run(next, func(t *testing.T) {
			old := use(t, env.Create(t, harness.Claim{Parameters: map[string]string{"mounter": lab.Fuse}}), node)
			w := startWriter(t, old.pod)
			mappers, err := env.Node(node).Mappers(harness.Context(t))
			if err != nil || len(mappers) != 1 {
				t.Fatalf("%s has the mappers %v (error: %v), want one", node, mappers, err)
			}
			harness.Must(t, env.Node(node).Kill(harness.Context(t), mappers[0]))
			w.wantFailure(t)

			harness.Must(t, old.NodeUnpublish(node, old.pod.Name))
			harness.Must(t, old.Unstage(node))
			wantNothingLeft(t, old.Volume, node)
			if client := recordedClient(t, old.Volume, node); client != old.client {
				t.Fatalf("the record has the client %q, want the killed %s", client, old.client)
			}

			to := node
			if next == "moved" {
				harness.Must(t, old.Unpublish(node))
				to = steadyA
			}
			pod := old.Attach(to)
			wantFenced(t, old.Volume, old.client)
			wantInLedger(t, old.Volume, old.client, node)
			pod.Want(0, old.data)
			w.wantKept(t, pod)
		})
	}
}

func TestRebootedNodeStagesWithNoNewPublish(t *testing.T) {
	node := borrowNode(t)
	var volumes []inUse
	var writers []*writer
	for _, form := range []string{block, ext4, xfs} {
		held := use(t, create(t, form), node)
		volumes, writers = append(volumes, held), append(writers, startWriter(t, held.pod))
	}
	env.Break(t, lab.Kill, node)
	for _, w := range writers {
		w.awaitEnd(t)
	}
	env.Break(t, lab.Restart, node)

	for i, held := range volumes {
		harness.Must(t, held.Stage(node))
		harness.Must(t, held.NodePublish(node, held.pod.Name))
		held.pod.Want(0, held.data)
		writers[i].wantKept(t, held.pod)
		data := held.pod.Fill(0)
		if client := lockHolder(t, held.Volume, node); client == held.client || client != recordedClient(t, held.Volume, node) {
			t.Fatalf("the lock is %s's, want a new client that the record has: %s", client, storedRecord(t, held.Volume))
		}
		// The new boot id proves the old client gone. Its watch may linger, and must stand in nobody's way.
		held.pod.Detach()
		held.Attach(steadyB).Want(0, data)
		wantNotFenced(t, held.client)
	}
}

// A process that makes a mount namespace takes a copy of every mount, which keeps the volume's device open.
// That goes for the other tests' volumes too, so this one runs alone.
func TestMountCopiedToAnotherNamespaceDoesNotHoldAVolume(t *testing.T) {
	held := use(t, create(t, ext4), steadyB)
	node, ctx := env.Node(steadyB), harness.Context(t)
	ready := held.TargetPath(steadyB, "ready")
	// It lets go of every other volume at once, and of this one's pod.
	const script = `findmnt -rno TARGET,SOURCE,FSTYPE | grep -E ' /dev/(loop|rbd)| fuse.palisade$' | cut -d' ' -f1 |
		grep -vxF -e / -e "$1" | xargs -r umount --lazy
		: >"$2"; exec sleep 600`
	holder, err := node.Start(ctx, "/", held.TargetPath(steadyB, "log"), []string{"PATH=/usr/bin"},
		[]string{"/usr/bin/unshare", "--mount", "sh", "-c", script, "sh", held.StagingPath(steadyB), ready})
	harness.Must(t, err)
	defer func() { harness.Must(t, node.Kill(harness.Context(t), holder)) }()
	harness.Eventually(t, "the namespace", func() error { return errorOf(node.Stat(ctx, ready)) })

	held.pod.Detach()
	wantNoLock(t, held.Volume)
	wantNotFenced(t, held.client)
	held.Attach(steadyA).Want(0, held.data)
}
