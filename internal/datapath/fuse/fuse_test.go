package fuse

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestCheckTellsAFenceFromADeath(t *testing.T) {
	m := Mapper{Dir: t.TempDir()}
	if err := os.Mkdir(string(m.dir("a")), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := m.Check("a", ""); err == nil || errors.Is(err, datapath.ErrFenced) {
		t.Errorf("with no mapper: got %v", err)
	}
	if err := m.CutOff("a"); err != nil {
		t.Fatal(err)
	}
	if err := m.Check("a", ""); !errors.Is(err, datapath.ErrFenced) {
		t.Errorf("after CutOff: got %v", err)
	}
	if names, err := m.Running(); len(names) > 0 || err != nil {
		t.Errorf("running: %q, %v", names, err)
	}
}

func TestAMappersReport(t *testing.T) {
	for sent, want := range map[string]struct {
		kind volume.Kind
		text string
	}{
		`{"address":"10.0.0.1:0/1"}`:             {"", "10.0.0.1:0/1"},
		`{"kind":"not found","error":"no pool"}`: {volume.ErrNotFound, "no pool"},
		``:                                       {"", "the mapper died"},
	} {
		reports, mapper, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		_, writeErr := mapper.WriteString(sent)
		orders, createErr := os.Create(t.TempDir() + "/orders")
		if err := errors.Join(writeErr, createErr, mapper.Close()); err != nil {
			t.Fatal(err)
		}
		m := &startingMapper{
			dir: mappingDir(t.TempDir()), orders: orders, reports: reports, decoder: json.NewDecoder(reports),
		}
		address, err := exchange(m, true)
		m.closePipes()
		got := string(address)
		if err != nil {
			got = err.Error()
		}
		if volume.KindOf(err) != want.kind || !strings.HasPrefix(got, want.text) {
			t.Errorf("%s: got %q, of the kind %q", sent, got, volume.KindOf(err))
		}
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
