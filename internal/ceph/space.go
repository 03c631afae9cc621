package ceph

import (
	"slices"
	"strings"
	"time"
)

// fullPoolsLifetime lets a listing of many volumes ask the monitors once.
const fullPoolsLifetime = time.Second

// fullPools holds, by name, whether each full pool is at its quota.
type fullPools struct {
	atQuota map[string]bool
	read    time.Time
}

// ForgetSpace makes the next FullPools and RecentUsage ask the monitors, for a caller that acts on the answer once.
func (l *Link) ForgetSpace() {
	l.full.Store(nil)
	l.usages.Store(nil)
}

// FullPools returns, by name, whether each full pool is at its quota.
func (l *Link) FullPools() (map[string]bool, error) {
	if last := l.full.Load(); last != nil && time.Since(last.read) < fullPoolsLifetime {
		return last.atQuota, nil
	}
	pools, err := query[[]struct {
		Name  string `json:"pool_name"`
		Flags string `json:"flags_names"`
	}](l, command{Prefix: "osd pool ls", Detail: "detail"})
	if err != nil {
		return nil, err
	}
	full := map[string]bool{}
	for _, pool := range pools {
		if flags := strings.Split(pool.Flags, ","); slices.Contains(flags, "full") {
			full[pool.Name] = slices.Contains(flags, "full_quota")
		}
	}
	l.full.Store(&fullPools{atQuota: full, read: time.Now()})
	return full, nil
}
