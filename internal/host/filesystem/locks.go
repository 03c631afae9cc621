package filesystem

import (
	"fmt"
	"os"
	"strings"
)

// HasLocks reports whether a process in this process's PID namespace has locked one of the filesystem's files.
func (m Mounted) HasLocks() (bool, error) {
	// A read skips a line if another lock goes meanwhile, so one that finds none is not enough.
	for range 3 {
		// A line reads "1: FLOCK  ADVISORY  WRITE 153 00:26:1099511634288 0 EOF".
		locks, err := os.ReadFile("/proc/locks")
		if err != nil || strings.Contains(string(locks), fmt.Sprintf(" %02x:%02x:", m.Major, m.Minor)) {
			return err == nil, err
		}
	}
	return false, nil
}
