package cephfs

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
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
