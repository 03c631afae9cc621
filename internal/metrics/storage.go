package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// WatchRoom reports how full each pool is.
func (m *Metrics) WatchRoom(rooms func() []volume.PoolRoom) {
	labels := []string{"ceph_cluster", "pool"}
	stored := gauge("palisade_pool_stored_bytes", "Data in the pool, without its replicas.", labels...)
	available := gauge("palisade_pool_available_bytes", "How much more data fits, within the quota.", labels...)
	claimed := gauge("palisade_pool_claimed_bytes", "Sum of the sizes of the volumes in the pool.", labels...)
	m.collect(func(samples chan<- prometheus.Metric) {
		for _, room := range rooms() {
			stored.send(samples, float64(room.Stored), room.Cluster, room.Name)
			available.send(samples, float64(room.Available), room.Cluster, room.Name)
			claimed.send(samples, float64(room.Claimed), room.Cluster, room.Name)
		}
	})
}

// WatchCephHealth reports what ails the bundled Ceph. It reports nothing while the monitors do not answer.
func (m *Metrics) WatchCephHealth(read func() (ceph.Health, error)) {
	degraded := gauge("palisade_ceph_degraded", "1 while the bundled Ceph lacks a daemon or a copy.")
	nearlyFull := gauge("palisade_ceph_nearly_full", "1 while a disk of the bundled Ceph is running out of room.")
	m.collect(func(samples chan<- prometheus.Metric) {
		if health, err := read(); err == nil {
			degraded.send(samples, float64(min(len(health.Degraded()), 1)))
			nearlyFull.send(samples, float64(min(len(health.NearlyFull()), 1)))
		}
	})
}

// WatchVolumeIO reports the I/O of each volume that is staged on this node.
func (m *Metrics) WatchVolumeIO(each func(visit func(volume.Title, blockdev.Device, blockdev.IO))) {
	// A scrape adds a label "namespace" of its own: that of the driver's pod.
	labels := []string{"claim_namespace", "claim", "volume", "device", "operation"}
	requests := counter("palisade_volume_requests_total", "Requests to the volume that have ended.", labels...)
	bytes := counter("palisade_volume_bytes_total", "Bytes that those requests covered.", labels...)
	seconds := counter("palisade_volume_request_seconds_total", "Time that those requests took.", labels...)
	m.collect(func(samples chan<- prometheus.Metric) {
		each(func(title volume.Title, device blockdev.Device, io blockdev.IO) {
			// Anybody on the node's network can read this, so it has no name from Ceph.
			name := volume.Digest(title.Image)[:12]
			for operation, done := range map[string]blockdev.Requests{"read": io.Read, "write": io.Write, "discard": io.Discard} {
				values := []string{title.Claim.Namespace, title.Claim.Name, name, string(device), operation}
				requests.send(samples, float64(done.Count), values...)
				bytes.send(samples, float64(done.Bytes), values...)
				seconds.send(samples, done.Waited.Seconds(), values...)
			}
		})
	})
}
