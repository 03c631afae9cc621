package filesystem

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestAMountIsFoundThroughASymlink(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	link := filepath.Join(t.TempDir(), "kubelet")
	if err := os.Symlink(dir, link); err != nil {
		t.Fatal(err)
	}
	mounts := Mounts{
		{ID: 1, Mountpoint: dir, Optional: "shared:1"},
		{ID: 2, Parent: 1, Mountpoint: dir + "/a"},
		{ID: 3, Parent: 2, Mountpoint: dir + "/a/b"},
	}
	if !mounts.Has(link) || !mounts.Has(link+"/a") || mounts.Has(link+"/b") {
		t.Error("the mounts are not found by the link's paths")
	}
	if !mounts.SharesUnder(link+"/a") || mounts.SharesUnder(dir+"/a/b") {
		t.Error("sharing does not go by the parent mount")
	}
}

func TestSuperblocks(t *testing.T) {
	start := make([]byte, superblockEnd)
	if got := parseSuperblock(start); got != (Superblock{}) {
		t.Errorf("zeroes: got %+v", got)
	}
	copy(start, "XFSB")
	binary.BigEndian.PutUint32(start[4:], 4096)
	binary.BigEndian.PutUint64(start[8:], 256)
	binary.BigEndian.PutUint32(start[216:], 0x20)
	got := parseSuperblock(start)
	if got.Filesystem != volume.XFS || got.Size != volume.MiB || !strings.HasPrefix(got.Needs, "nrext64") {
		t.Errorf("XFS: got %+v", got)
	}
	if got.LagsBehind(2*volume.MiB-1) || !got.LagsBehind(2*volume.MiB) {
		t.Error("a filesystem should grow once it lags by a MiB")
	}
}
