package daemon

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// The Kubernetes suite covers version 1, with real pods.
func TestLeavePodOnCgroupV2AsRoot(t *testing.T) {
	mountPoint := t.TempDir()
	if err := unix.Mount("cgroup2", mountPoint, "cgroup2", 0, ""); err != nil {
		t.Fatalf("this test needs root, to mount cgroup2: %v", err)
	}
	defer unix.Unmount(mountPoint, unix.MNT_DETACH) //nolint:errcheck // TempDir's cleanup fails if this does
	root, err := os.MkdirTemp(filepath.Join(mountPoint, cgroupV2Of(t, os.Getpid())), "palisade-test-")
	if err != nil {
		t.Fatal(err)
	}
	defer os.Remove(root)
	defer os.Remove(filepath.Join(root, cgroupName))

	for range 2 { // The second finds the cgroup there.
		process := exec.Command("sleep", "60")
		if err := process.Start(); err != nil {
			t.Fatal(err)
		}
		err := leavePod(root, process.Process.Pid)
		got := cgroupV2Of(t, process.Process.Pid)
		_, _ = process.Process.Kill(), process.Wait()
		if want := filepath.Join(filepath.Base(root), cgroupName); err != nil || !strings.HasSuffix(got, want) {
			t.Fatalf("the process is in %s, not in %s: %v", got, want, err)
		}
	}
}

func cgroupV2Of(t *testing.T, pid int) string {
	t.Helper()
	groups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		t.Fatal(err)
	}
	_, group, _ := strings.Cut("\n"+string(groups), "\n0::")
	return strings.TrimSpace(group)
}

func TestLeavePodNeedsCgroups(t *testing.T) {
	if err := leavePod(t.TempDir(), os.Getpid()); err == nil || !strings.Contains(err.Error(), "no cgroup hierarchy") {
		t.Fatalf("got %v", err)
	}
}
