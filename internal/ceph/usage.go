package ceph

import (
	"math"
	"time"
)

// usageLifetime is about how often the OSDs report their figures.
const usageLifetime = 5 * time.Second

// Usage is how full a pool is, in bytes of data and so without its replicas.
type Usage struct {
	Stored int64
	// Available is within the pool's quota. Other pools on the same disks can take it too.
	Available int64
}

type poolUsages struct {
	byID map[int64]Usage
	read time.Time
}

// RecentUsage is Usage for a frequent caller: it may be a few seconds older.
func (p *Pool) RecentUsage() (Usage, error) {
	if last := p.Link.usages.Load(); last != nil && time.Since(last.read) < usageLifetime {
		if usage, known := last.byID[p.Place.Pool]; known {
			return usage, nil
		}
	}
	return p.Usage()
}

// Usage asks the monitors how full the pool is.
func (p *Pool) Usage() (Usage, error) {
	byID, err := p.Link.Usages()
	usage, known := byID[p.Place.Pool]
	if err == nil && !known {
		return usage, unavailable("Ceph has no usage figures for pool %s yet: is a manager running?", p.Name)
	}
	return usage, err
}

// Usages asks the monitors how full each pool is, by id.
func (l *Link) Usages() (map[int64]Usage, error) {
	reply, err := query[struct {
		Pools []struct {
			ID    int64
			Stats poolStats
		}
	}](l, command{Prefix: "df", Detail: "detail"})
	if err != nil {
		return nil, err
	}
	byID := map[int64]Usage{}
	for _, pool := range reply.Pools {
		byID[pool.ID] = pool.Stats.usage()
	}
	l.usages.Store(&poolUsages{byID: byID, read: time.Now()})
	return byID, nil
}

type poolStats struct {
	Stored, Objects int64
	Available       int64 `json:"max_avail"`
	QuotaBytes      int64 `json:"quota_bytes"`
	QuotaObjects    int64 `json:"quota_objects"`
}

func (s poolStats) usage() Usage {
	const objectSize = 4 << 20
	available := s.Available
	if s.QuotaBytes > 0 {
		available = min(available, s.QuotaBytes-s.Stored)
	}
	if s.QuotaObjects > 0 && s.QuotaObjects < math.MaxInt64/objectSize {
		available = min(available, (s.QuotaObjects-s.Objects)*objectSize)
	}
	return Usage{Stored: s.Stored, Available: max(available, 0)}
}
