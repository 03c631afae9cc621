package krbd

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestKindsOfAFailedMap(t *testing.T) {
	for errno, want := range map[unix.Errno]volume.Kind{
		unix.ETIMEDOUT: volume.ErrUnavailable, unix.EACCES: volume.ErrDenied,
		unix.ENXIO: volume.ErrRefused, unix.EBUSY: volume.ErrRefused, unix.ENOENT: "",
	} {
		if err := explainMap(datapath.Request{}, errno); volume.KindOf(err) != want || !errors.Is(err, errno) {
			t.Errorf("%v: got %v, of the kind %q", errno, err, volume.KindOf(err))
		}
	}
}

func TestLimitsNeedTheIOController(t *testing.T) {
	m := Mapper{HostCgroups: t.TempDir()}
	for _, file := range []struct{ path, text string }{
		{"cgroup.subtree_control", "cpu memory"}, {"cgroup.subtree_control", "cpu io"}, {"kubepods/io.max", ""},
	} {
		if err := m.Limit("", "", volume.Limits{ReadIOPS: 1}); !errors.Is(err, volume.ErrRefused) {
			t.Errorf("before %v: got %v, want a refusal", file, err)
		}
		if err := m.Limit("", "", volume.Limits{}); err != nil {
			t.Errorf("before %v, with no limits: %v", file, err)
		}
		path := filepath.Join(m.HostCgroups, file.path)
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(file.text), 0o600))
		if err != nil {
			t.Fatal(err)
		}
	}
	if files, err := m.limitFiles(); len(files) != 1 || err != nil {
		t.Errorf("got %q, %v", files, err)
	}
}
