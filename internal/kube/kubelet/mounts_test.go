package kubelet

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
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
