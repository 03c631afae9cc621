package ceph

import (
	"math"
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

// Available returns a pool's free space in bytes, within its quota.
func (p *Pool) Available() (int64, error) {
	usage, err := query[struct {
		Pools []struct {
			ID    int64
			Stats struct {
				Stored, Objects int64
				Available       int64 `json:"max_avail"`
				QuotaBytes      int64 `json:"quota_bytes"`
				QuotaObjects    int64 `json:"quota_objects"`
			}
		}
	}](p.Link, command{Prefix: "df", Detail: "detail"})
	if err != nil {
		return 0, err
	}
	for _, pool := range usage.Pools {
		if pool.ID != p.Place.Pool {
			continue
		}
		const objectSize = 4 << 20
		available := pool.Stats.Available
		if quota := pool.Stats.QuotaBytes; quota > 0 {
			available = min(available, quota-pool.Stats.Stored)
		}
		if quota := pool.Stats.QuotaObjects; quota > 0 && quota < math.MaxInt64/objectSize {
			available = min(available, (quota-pool.Stats.Objects)*objectSize)
		}
		return max(available, 0), nil
	}
	return 0, unavailable("Ceph has no usage figures for pool %s yet: is a manager running?", p.Name)
}
