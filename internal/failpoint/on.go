//go:build failpoints

// Package failpoint lets tests kill or pause the driver between two steps.
// It does nothing unless the driver is built with the tag "failpoints".
package failpoint

import (
	"bytes"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

// Reach obeys the file of that name in $PALISADE_FAILPOINT_DIR. On "kill" it
// removes the file and kills the process. On "pause" it creates NAME.reached
// and waits until the file is removed.
func Reach(name string) {
	dir := os.Getenv("PALISADE_FAILPOINT_DIR")
	if dir == "" {
		return
	}
	path := filepath.Join(dir, name)
	order, _ := os.ReadFile(path)
	switch string(bytes.TrimSpace(order)) {
	case "kill":
		_ = os.Remove(path)
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	case "pause":
		_ = os.WriteFile(path+".reached", nil, 0o600)
		for waiting := true; waiting; {
			waiting = paused(path)
		}
	}
}

// polling has paused calls take turns: in an emulated guest, two dozen that poll at once leave time for nothing else.
var polling sync.Mutex

func paused(path string) bool {
	polling.Lock()
	defer polling.Unlock()
	time.Sleep(100 * time.Millisecond)
	_, err := os.Stat(path)
	return err == nil
}

// Without reports whether $PALISADE_FAILPOINT_DIR has the file without.NAME. That
// takes a safeguard out, to show that the checks of the single writer can fail.
func Without(safeguard string) bool {
	dir := os.Getenv("PALISADE_FAILPOINT_DIR")
	if dir == "" {
		return false
	}
	_, err := os.Stat(filepath.Join(dir, "without."+safeguard))
	return err == nil
}
