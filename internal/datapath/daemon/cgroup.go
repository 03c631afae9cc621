package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// cgroupName is the cgroup, at the top of each hierarchy, that holds all mappers.
const cgroupName = "palisade-mappers"

// leavePod moves a process out of the pod's cgroups, all of whose processes are killed when the pod ends.
// Root is the host's /sys/fs/cgroup, of version 1, 2 or both.
func leavePod(root string, pid int) error {
	hierarchies, err := findHierarchies(root)
	if err != nil {
		return err
	}
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with this goroutine.
		enterHostCgroupNamespace()
		var errs []error
		for _, hierarchy := range hierarchies {
			errs = append(errs, joinCgroup(hierarchy, pid))
		}
		done <- errors.Join(errs...)
	}()
	if err := <-done; err != nil {
		return fmt.Errorf("move the mapper out of the plugin's cgroup: %w", err)
	}
	return nil
}

func findHierarchies(root string) ([]string, error) {
	if _, err := os.Stat(filepath.Join(root, "cgroup.procs")); err == nil {
		return []string{root}, nil
	}
	entries, err := os.ReadDir(root)
	var hierarchies []string
	for _, entry := range entries {
		path := filepath.Join(root, entry.Name())
		if _, err := os.Stat(filepath.Join(path, "cgroup.procs")); err == nil && entry.IsDir() {
			hierarchies = append(hierarchies, path)
		}
	}
	if len(hierarchies) == 0 {
		return nil, errors.Join(fmt.Errorf("--host-cgroups is %s, where no cgroup hierarchy is mounted", root), err)
	}
	return hierarchies, nil
}

// enterHostCgroupNamespace matters where the runtime gives the pod a cgroup namespace, out of which version 2 lets
// no process be moved. If it was needed and fails, the move fails too, and says so.
func enterHostCgroupNamespace() {
	if namespace, err := os.Open("/proc/1/ns/cgroup"); err == nil {
		_ = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWCGROUP)
		_ = namespace.Close()
	}
}

func joinCgroup(hierarchy string, pid int) error {
	group := filepath.Join(hierarchy, cgroupName)
	if err := os.Mkdir(group, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	// A version 1 cpuset starts with no CPUs and no memory, and takes no process until it has some.
	if _, err := os.Stat(filepath.Join(hierarchy, "cpuset.mem_exclusive")); err == nil {
		for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
			all, err := os.ReadFile(filepath.Join(hierarchy, name))
			if err == nil {
				err = os.WriteFile(filepath.Join(group, name), all, 0)
			}
			if err != nil {
				return err
			}
		}
	}
	return os.WriteFile(filepath.Join(group, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0)
}
