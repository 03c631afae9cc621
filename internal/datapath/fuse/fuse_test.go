package fuse

import (
	"errors"
	"os"
	"testing"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

func TestCheckTellsAFenceFromADeath(t *testing.T) {
	m := Mapper{Dir: t.TempDir()}
	if err := os.Mkdir(string(m.dir("a").Dir), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := m.Check("a", ""); err == nil || errors.Is(err, datapath.ErrFenced) {
		t.Errorf("with no mapper: got %v", err)
	}
	if err := m.dir("a").CutOff(); err != nil {
		t.Fatal(err)
	}
	if err := m.Check("a", ""); !errors.Is(err, datapath.ErrFenced) {
		t.Errorf("after CutOff: got %v", err)
	}
	if names, err := m.Running(); len(names) > 0 || err != nil {
		t.Errorf("running: %q, %v", names, err)
	}
}

func TestFindDir(t *testing.T) {
	mounts := filesystem.Mounts{
		{Mountpoint: "/lost/fuse/a/mnt", FSType: fuseType},
		{Mountpoint: "/other/fuse/b/mnt", FSType: "tmpfs"},
	}
	if a, b := FindDir("a", mounts), FindDir("b", mounts); a != "/lost/fuse" || b != "" {
		t.Errorf("got %q and %q", a, b)
	}
}
