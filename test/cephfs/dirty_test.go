package cephfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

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
	harness.Eventually(t, "the node to end the mount", func() error {
		log, err := os.ReadFile(env.LogPath(nodeA))
		if !regexp.MustCompile(`ended a mapping that was fenced.*` + client).Match(log) {
			return errors.Join(err, errors.New("its log does not say so"))
		}
		return nil
	})
	_ = dirty.Close(ctx) // it fails on ceph-fuse
	harness.Must(t, errors.Join(v.NodeUnpublish(nodeA, "pod"), v.Unstage(nodeA)))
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
