package ceph

import (
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/volume"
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

// CheckSpace gives ErrExhausted if one of the pools is full.
func (l *Link) CheckSpace(pools ...string) error {
	full, err := l.FullPools()
	if err != nil {
		return err
	}
	for _, name := range pools {
		switch atQuota, isFull := full[name]; {
		case atQuota:
			return volume.ErrExhausted.Errorf(`the pool is full, so writes wait: %s is at its quota; `+
				`delete volumes or snapshots, or raise it with "ceph osd pool set-quota"`, name)
		case isFull:
			return volume.ErrExhausted.Errorf(`the pool is full, so writes wait: an OSD of %s has no room; `+
				`delete volumes or snapshots, or add disks`, name)
		}
	}
	return nil
}
