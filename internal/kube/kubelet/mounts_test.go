package kubelet

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestThePluginsOwnErrorDoesNotBlameTheKubeletsFolder(t *testing.T) {
	var mounts Mounts
	mounts.SetProcess(Process{PID: os.Getpid()})
	err := mounts.CheckSeen("target_path", filepath.Join(t.TempDir(), "missing"))
	if !errors.Is(err, fs.ErrNotExist) || strings.Contains(err.Error(), "kubeletDir") {
		t.Errorf("got %v", err)
	}
}

func TestAKubeletThatHasStoppedIsOnlyHidden(t *testing.T) {
	if _, err := (Process{PID: math.MaxInt32}).stat("/"); !errors.Is(err, errHidden) {
		t.Errorf("got %v", err)
	}
}

func TestAPathWhoseParentIsMissingIsRefused(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "file"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	var none *Mounts
	if err := none.CheckParent("target_path", filepath.Join(dir, "target")); err != nil {
		t.Error(err)
	}
	var mounts Mounts
	mounts.SetProcess(Process{Dir: "/kubelet"})
	for _, parent := range []string{"missing", "file", "file/below"} {
		path := filepath.Join(dir, parent, "target")
		if err := none.CheckParent("target_path", path); !errors.Is(err, volume.ErrRefused) {
			t.Errorf("%s, with no kubelet: got %v", parent, err)
		}
		err := mounts.CheckParent("target_path", path)
		if !errors.Is(err, volume.ErrRefused) || !strings.Contains(err.Error(), "the kubelet's folder is /kubelet") {
			t.Errorf("%s: got %v", parent, err)
		}
	}
}

func TestTheKubeletMustSeeTheSameFile(t *testing.T) {
	dir, kubelet := t.TempDir(), Process{PID: os.Getpid()}
	var mounts Mounts
	if err := mounts.CheckSeen("target_path", dir); err != nil {
		t.Errorf("before a kubelet has called: %v", err)
	}
	mounts.SetProcess(kubelet)
	if err := mounts.CheckSeen("target_path", dir); err != nil {
		t.Error(err)
	}
	mounted, err := os.Stat(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	if err := kubelet.sees(dir, mounted); err == nil || !strings.Contains(err.Error(), "does not see the mount") {
		t.Errorf("another file at the path gave %v", err)
	}
	if err := kubelet.sees(filepath.Join(dir, "missing"), mounted); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("no file at the path gave %v", err)
	}
}

func TestWithoutHostPIDAPathMustBeASharedMount(t *testing.T) {
	var mounts Mounts
	mounts.SetProcess(Process{})
	err := mounts.CheckSeen("target_path", t.TempDir())
	if !errors.Is(err, volume.ErrRefused) || !strings.Contains(err.Error(), "not shared with the node") {
		t.Errorf("got %v", err)
	}
}

func TestNothingIsProvedWithoutTheKubeletsFolder(t *testing.T) {
	var mounts Mounts
	if err := mounts.Prove("driver"); err == nil {
		t.Error("proved before a kubelet has called")
	}
	mounts.SetProcess(Process{Dir: t.TempDir()})
	for range 2 {
		if err := mounts.Prove("driver"); !errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), Advice) {
			t.Errorf("got %v", err)
		}
	}
}
