// Package netns makes network namespaces that are pinned to a file, and runs code inside them.
package netns

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Create makes a namespace that lives until Remove is called on path.
func Create(path string) error {
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	return onSpareThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("create a network namespace (needs CAP_SYS_ADMIN): %w", err)
		}
		if err := unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("pin a network namespace to %s: %w", path, err)
		}
		return nil
	})
}

// Exists reports whether a namespace is pinned to path.
func Exists(path string) bool {
	var st unix.Statfs_t
	return unix.Statfs(path, &st) == nil && st.Type == unix.NSFS_MAGIC
}

// Remove unpins the namespace, if there is one.
func Remove(path string) error {
	if Exists(path) {
		if err := unix.Unmount(path, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmount %s: %w", path, err)
		}
	}
	// Unlinking also drops the copies that other mount namespaces hold.
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Do runs fn on a thread inside the namespace. Sockets, C threads and processes that fn makes are inside it too;
// goroutines that it starts are not.
func Do(path string, fn func() error) error {
	ns, err := os.Open(path)
	if err != nil {
		return err
	}
	defer ns.Close()
	return onSpareThread(func() error {
		if err := unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter %s: %w", path, err)
		}
		return fn()
	})
}

// onSpareThread runs fn on a thread that is thrown away afterwards. That is never the main thread, whose namespace
// /proc reports as the whole process's: the lab would take the caller for one of its own.
func onSpareThread(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		err := errors.New("the function ended its goroutine")
		defer func() { done <- err }()
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			defer runtime.UnlockOSThread()
			err = onSpareThread(fn)
			return
		}
		err = fn()
	}()
	return <-done
}
