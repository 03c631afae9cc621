package ceph

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
)

// Health is what the monitors say of the whole cluster.
type Health struct {
	// Checks are Ceph's warnings that are not muted, in the order of their codes.
	Checks []HealthCheck `json:"checks"`
	// Monitors and Quorum hold ids.
	Monitors []string `json:"monitors"`
	Quorum   []string `json:"quorum"`
	Hosts    []Host   `json:"hosts"`
	Recovery Recovery `json:"recovery"`
}

// HealthCheck is one of Ceph's warnings.
type HealthCheck struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// Host is a CRUSH host that has OSDs.
type Host struct {
	Name   string `json:"name"`
	OSDs   []int  `json:"osds"`
	OSDsUp int    `json:"osdsUp"`
	Bytes  int64  `json:"bytes"`
}

// Recovery counts copies of objects.
type Recovery struct {
	Missing   int64 `json:"missing"`
	Misplaced int64 `json:"misplaced"`
	// Total is 0 while none is missing or misplaced.
	Total          int64 `json:"total"`
	PerSecond      int64 `json:"perSecond"`
	BytesPerSecond int64 `json:"bytesPerSecond"`
}

// Left estimates how long recovery will take at its present speed. It is 0 if recovery stands still.
func (r Recovery) Left() time.Duration {
	if r.PerSecond == 0 {
		return 0
	}
	return time.Duration(1+(r.Missing+r.Misplaced)/r.PerSecond) * time.Second
}

func (h Health) messages(codes ...string) (messages []string) {
	for _, check := range h.Checks {
		if slices.Contains(codes, check.Code) {
			messages = append(messages, check.Message)
		}
	}
	return messages
}

// Stalled says why some volumes cannot be used now.
func (h Health) Stalled() []string {
	return h.messages("PG_AVAILABILITY", "OSD_FULL", "MDS_ALL_DOWN", "FS_DEGRADED", "OBJECT_UNFOUND")
}

// Degraded says why the cluster has fewer working daemons or copies than it should.
func (h Health) Degraded() []string {
	return h.messages("MON_DOWN", "OSD_DOWN", "MGR_DOWN", "MDS_ALL_DOWN", "FS_DEGRADED",
		"PG_AVAILABILITY", "PG_DEGRADED", "PG_DAMAGED", "OBJECT_UNFOUND")
}

// NearlyFull says which disks are running out of room. A monitor's also holds the sparse file of an OSD.
func (h Health) NearlyFull() []string {
	return h.messages("OSD_NEARFULL", "OSD_BACKFILLFULL", "OSD_FULL", "MON_DISK_LOW", "MON_DISK_CRIT")
}

// Health asks only the monitors, so it works while the pools do not.
func (l *Link) Health() (Health, error) {
	status, err := Query[struct {
		Health struct {
			Checks map[string]struct {
				Muted   bool
				Summary struct{ Message string }
			}
		}
		Groups struct {
			Missing        int64 `json:"degraded_objects"`
			MissingOf      int64 `json:"degraded_total"`
			Misplaced      int64 `json:"misplaced_objects"`
			MisplacedOf    int64 `json:"misplaced_total"`
			PerSecond      int64 `json:"recovering_objects_per_sec"`
			BytesPerSecond int64 `json:"recovering_bytes_per_sec"`
		} `json:"pgmap"`
	}](l, "status")
	if err != nil {
		return Health{}, err
	}
	groups := status.Groups
	health := Health{Checks: []HealthCheck{}, Recovery: Recovery{
		Missing: groups.Missing, Misplaced: groups.Misplaced, Total: max(groups.MissingOf, groups.MisplacedOf),
		PerSecond: groups.PerSecond, BytesPerSecond: groups.BytesPerSecond,
	}}
	for _, code := range slices.Sorted(maps.Keys(status.Health.Checks)) {
		if check := status.Health.Checks[code]; !check.Muted {
			health.Checks = append(health.Checks, HealthCheck{code, check.Summary.Message})
		}
	}
	var quorumErr error
	health.Monitors, health.Quorum, quorumErr = l.Quorum()
	health.Hosts, err = l.Hosts()
	return health, errors.Join(quorumErr, err)
}

// Quorum returns the ids of all the monitors, and of those in the quorum.
func (l *Link) Quorum() (monitors, quorum []string, _ error) {
	status, err := Query[struct {
		Quorum []string `json:"quorum_names"`
		Monmap struct{ Mons []struct{ Name string } }
	}](l, "quorum_status")
	for _, monitor := range status.Monmap.Mons {
		monitors = append(monitors, monitor.Name)
	}
	return monitors, status.Quorum, err
}

// Hosts lists the CRUSH hosts that have OSDs, by name.
func (l *Link) Hosts() ([]Host, error) {
	tree, err := Query[struct {
		Nodes []struct {
			ID                 int
			Name, Type, Status string
			Children           []int
			TiB                float64 `json:"crush_weight"`
		}
	}](l, "osd tree")
	hosts := []Host{}
	for _, bucket := range tree.Nodes {
		if bucket.Type != "host" || len(bucket.Children) == 0 {
			continue
		}
		host := Host{Name: bucket.Name, OSDs: slices.Sorted(slices.Values(bucket.Children))}
		for _, osd := range tree.Nodes {
			if !slices.Contains(host.OSDs, osd.ID) {
				continue
			}
			host.Bytes += int64(osd.TiB * (1 << 40))
			if osd.Status == "up" {
				host.OSDsUp++
			}
		}
		hosts = append(hosts, host)
	}
	slices.SortFunc(hosts, func(a, b Host) int { return strings.Compare(a.Name, b.Name) })
	return hosts, err
}
