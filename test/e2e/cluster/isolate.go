package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const isolatedVariable = "PALISADE_E2E_ISOLATED"

// Isolate runs this program again in network and mount namespaces of its own, and exits as that run does. It
// returns in the second run, where the cluster's bridge has no link to the real machine's network.
func Isolate() error {
	if os.Getenv(isolatedVariable) != "" {
		return dropForeignMounts()
	}
	if os.Geteuid() != 0 {
		return errors.New("the Kubernetes suite needs root")
	}
	if _, err := os.Stat("/sys/fs/cgroup/cpu/tasks"); err != nil {
		return errors.New("the Kubernetes suite needs cgroup v1: boot with systemd.unified_cgroup_hierarchy=0")
	}

	runtime.LockOSThread() // Pdeathsig fires when the starting thread ends.
	again := exec.Command("/proc/self/exe", os.Args[1:]...)
	again.Env = append(os.Environ(), isolatedVariable+"=1")
	again.Stdout, again.Stderr = os.Stdout, os.Stderr
	again.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	if err := again.Run(); again.ProcessState == nil {
		return fmt.Errorf("enter new namespaces: %w", err)
	}
	os.Exit(again.ProcessState.ExitCode())
	return nil
}

// dropForeignMounts lets go of this namespace's copies of volumes that others have mounted, such as a running lab's.
// A copy would keep their devices busy.
func dropForeignMounts() error {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !isFUSE(m) && m.FSType != "nsfs" && !strings.Contains(m.Source+m.Root, "/loop"), false
	})
	for _, m := range mounts {
		if m.Mountpoint != "/" {
			_ = unix.Unmount(m.Mountpoint, unix.MNT_DETACH) // It may have gone with its parent.
		}
	}
	return err
}

func isFUSE(m *mountinfo.Info) bool {
	return m.FSType == "fuse" || strings.HasPrefix(m.FSType, "fuse.")
}
