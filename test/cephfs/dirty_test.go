package cephfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// The kernel's client keeps its dirty pages when its session ends. A forced unmount after that strands them, and the
// last unmount then stops at a kernel BUG.
func TestAFencedMountWithDirtyDataIsEndedWithoutHarmToItsNode(t *testing.T) {
	safeguard := filepath.Join(env.FailpointDir(nodeA), "without.teardown")
	harness.Must(t, os.WriteFile(safeguard, nil, 0o644))
	defer func() { harness.Must(t, os.RemoveAll(safeguard)) }()
	v, ctx := env.Create(t, shared()), harness.Context(t)
	pod, client := v.Attach(nodeA), clientOn(t, v, nodeA)
	dirty, err := pod.Node.Open(ctx, pod.Path+"/dirty", os.O_RDWR|os.O_CREATE)
	harness.Must(t, err)
	harness.Must(t, dirty.Sync(ctx))
	_, err = dirty.WriteAt(ctx, []byte("never fsynced"), 0)
	harness.Must(t, errors.Join(err, v.Unpublish(nodeA)))
	if pod.Node.Mkdir(ctx, pod.Path+"/late") == nil { // by this the client knows that its session has ended
		t.Fatal("the fenced mount made a folder")
	}

	harness.Must(t, os.Remove(safeguard))
	awaitEnded(t, client)
	_ = dirty.Close(ctx) // it fails on ceph-fuse
	harness.Must(t, errors.Join(v.NodeUnpublish(nodeA, "pod"), v.Unstage(nodeA)))
}

// stallData keeps the filesystem's data pool from answering, by a rule that places it nowhere.
func stallData(t *testing.T) (resume func()) {
	env.Run(t, "ceph", "osd", "crush", "add-bucket", "nowhere", "root")
	env.Run(t, "ceph", "osd", "crush", "rule", "create-replicated", "nowhere", "nowhere", "osd")
	setRule := func(rule string) {
		env.Run(t, "ceph", "osd", "pool", "set", lab.Filesystem+"-data", "crush_rule", rule)
	}
	setRule("nowhere")
	resume = sync.OnceFunc(func() { setRule("replicated_rule") })
	t.Cleanup(resume)
	return resume
}

// writeTwice leaves processes whose second write to a page waits for the writeback of their first.
const writeTwice = `
import ctypes, os, sys
for path in sys.argv[1:]:
    fd, start_writeback = os.open(path, os.O_RDWR), 2
    os.pwrite(fd, b"first", 0)
    if os.fork() == 0:
        os.closerange(0, 3)
        ctypes.CDLL(None).sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), start_writeback)
        os.pwrite(fd, b"second", 0)
        os._exit(0)
`

// After a cut, the kernel's client may reach the MDS seconds before an OSD. A write that has waited for a page's
// writeback then dirties that page again, just as the node's own flush ends.
func TestAFencedMountIsEndedWithoutHarmWhileItsWritesWait(t *testing.T) {
	safeguard := filepath.Join(env.FailpointDir(nodeA), "without.teardown")
	harness.Must(t, os.WriteFile(safeguard, nil, 0o644))
	defer func() { harness.Must(t, os.RemoveAll(safeguard)) }()
	v, onKernel := env.Create(t, shared()), env.Lab.Options.Mounter == lab.KRBD
	pod := v.Attach(nodeA)
	files := strings.Fields(run(t, pod, "sh", "-c", `for n in 1 2 3 4 5 6 7 8; do echo >"$0/$n"; sync "$0/$n"; echo "$0/$n"; done`, pod.Path))
	resume := stallData(t)
	if onKernel { // with ceph-fuse, the script's own end would wait
		run(t, pod, append([]string{"python3", "-c", writeTwice}, files...)...)
	}
	harness.Must(t, v.Unpublish(nodeA))
	if pod.Node.Mkdir(harness.Context(t), pod.Path+"/late") == nil {
		t.Fatal("the fenced mount made a folder")
	}

	harness.Must(t, os.Remove(safeguard))
	if onKernel {
		run(t, pod, "sh", "-c", `until grep -qs fsconfig /proc/*/task/*/stack; do sleep 0.1; done`)
	}
	resume()
	harness.Eventually(t, "the node to unmount", func() error {
		return errors.Join(v.NodeUnpublish(nodeA, "pod"), v.Unstage(nodeA))
	})
}

// Without the flag, the kernel's fsync succeeds for the write that is under way at the fence, and ceph-fuse's for
// the one that is in its cache.
func TestWithSyncAllThatAFencedMountAcknowledgesIsThere(t *testing.T) {
	safeguard := filepath.Join(env.FailpointDir(nodeA), "without.teardown")
	harness.Must(t, os.WriteFile(safeguard, nil, 0o644))
	defer func() { harness.Must(t, os.Remove(safeguard)) }()
	v := env.Create(t, harness.Claim{Capability: harness.Filesystem(harness.RWX, "", "sync")}.OnCephFS())
	pod, client, ctx := v.Attach(nodeA), clientOn(t, v, nodeA), harness.Context(t)
	file, err := pod.Node.Open(ctx, pod.Path+"/count", os.O_RDWR|os.O_CREATE)
	harness.Must(t, err)
	record := func(count int) error {
		if _, err := file.WriteAt(ctx, fmt.Append(nil, count), 0); err != nil {
			return err
		}
		return file.Sync(ctx)
	}
	idle, err := pod.Node.Open(ctx, pod.Path+"/idle", os.O_RDWR|os.O_CREATE)
	harness.Must(t, errors.Join(err, record(0)))
	_, err = idle.WriteAt(ctx, []byte("fsynced late"), 0)
	harness.Must(t, err)
	acknowledged := make(chan int, 1)
	go func() {
		count := 0
		for record(count+1) == nil {
			count++
		}
		acknowledged <- count
	}()

	// A paused client keeps its write, and follows the OSD map.
	env.Run(t, "ceph", "osd", "pause")
	env.Run(t, "ceph", "osd", "blocklist", "add", client)
	env.Run(t, "ceph", "osd", "unpause")
	last, idleErr := <-acknowledged, idle.Sync(ctx)
	harness.Must(t, v.Unpublish(nodeA))
	survivor := v.Attach(nodeB)
	if found, err := strconv.Atoi(run(t, survivor, "cat", survivor.Path+"/count")); err != nil || found < last {
		t.Errorf("write %d was acknowledged, and the file has %d, %v", last, found, err)
	}
	if found := run(t, survivor, "cat", survivor.Path+"/idle"); idleErr == nil && found != "fsynced late" {
		t.Errorf("a late fsync succeeded, and the file has %q", found)
	}
	_, _ = file.Close(ctx), idle.Close(ctx) // they may fail
	harness.Must(t, errors.Join(v.NodeUnpublish(nodeA, "pod"), v.Unstage(nodeA)))
}

// Without a cache of its own, ceph-fuse never tells the kernel to drop the pages of a file that another node writes.
func TestWithSyncAReaderSeesWhatAnotherNodeWrote(t *testing.T) {
	v := env.Create(t, harness.Claim{Capability: harness.Filesystem(harness.RWX, "", "sync")}.OnCephFS())
	reader, writer, ctx := v.Attach(nodeA), v.Attach(nodeB), harness.Context(t)
	file, err := writer.Node.Open(ctx, writer.Path+"/word", os.O_RDWR|os.O_CREATE)
	harness.Must(t, err)
	for _, word := range []string{"one", "two"} {
		_, err = file.WriteAt(ctx, []byte(word), 0)
		harness.Must(t, err)
		if found := run(t, reader, "cat", reader.Path+"/word"); found != word {
			t.Errorf("the reader finds %q after %q was written", found, word)
		}
	}
	harness.Must(t, file.Close(ctx))
}
