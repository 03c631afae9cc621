package node

import (
	"fmt"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/stopwatch"
	"github.com/palisade-csi/palisade/internal/volume"
)

// stalledAfter is longer than a group snapshot may pause a volume.
const stalledAfter = 20 * time.Second

// stallMonitor notices requests that wait while none of their kind ends. The zero value is ready for use.
type stallMonitor struct {
	mu sync.Mutex
	// devices is by the name of a mapping.
	devices map[string]deviceProgress
}

// deviceProgress times the two directions apart, as reads go on in a full pool.
type deviceProgress struct{ reads, writes progress }

// progress times for how long the count of ended requests has stood still. Its watch runs only while some wait.
type progress struct {
	ended uint64
	watch stopwatch.Stopwatch[uint64]
}

func (p progress) after(activity blockdev.Activity, now time.Time) progress {
	if activity.Waiting == 0 {
		return progress{}
	}
	p.ended = activity.Ended
	p.watch.Observe(p.ended, now)
	return p
}

// health counts up to now, as the next observation may itself be waiting for the stalled device.
func (p progress) health(direction string, now time.Time) (health volume.Health) {
	if waited := p.watch.Observe(p.ended, now); waited >= stalledAfter {
		since := now.Add(-waited).UTC().Format(time.RFC3339)
		health.Add(volume.Degraded, volume.IOStalled,
			fmt.Sprintf(`%s have waited for Ceph since %s: see "ceph health detail"`, direction, since))
	}
	return health
}

// activityOf is blockdev.Device.Activity.
type activityOf func(blockdev.Device) (reads, writes blockdev.Activity, _ error)

// observe notes the progress of each attachment's device, and forgets all others.
func (m *stallMonitor) observe(attachments []*attachment, activity activityOf, now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	devices := map[string]deviceProgress{}
	for _, a := range attachments {
		reads, writes, err := activity(a.Device)
		if err != nil {
			continue // it has no device just now
		}
		last := m.devices[a.Mapping]
		devices[a.Mapping] = deviceProgress{last.reads.after(reads, now), last.writes.after(writes, now)}
	}
	m.devices = devices
}

func (m *stallMonitor) health(mapping string, now time.Time) volume.Health {
	m.mu.Lock()
	defer m.mu.Unlock()
	device := m.devices[mapping]
	health := device.reads.health("reads", now)
	health.Merge(device.writes.health("writes", now))
	return health
}
