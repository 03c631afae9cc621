// Package metrics counts what the driver does, for Prometheus. docs/metrics.md describes each series.
package metrics

import (
	"context"
	"net/http"
	"path"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/kube/failover"
)

// buckets, in seconds, range from one read of a record to the longest call that the sidecars wait for.
var buckets = []float64{0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120}

// Metrics are those of one process. Only a node labels series by volume, as a controller has very many.
type Metrics struct {
	registry  *prometheus.Registry
	calls     *prometheus.HistogramVec
	refusals  *prometheus.CounterVec
	fences    prometheus.Histogram
	failovers *prometheus.CounterVec
}

// New returns the metrics of a process.
func New(version string) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector())
	registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	add := promauto.With(registry)
	add.NewGauge(prometheus.GaugeOpts{
		Name: "palisade_build_info", Help: "Always 1; the label holds the version.",
		ConstLabels: prometheus.Labels{"version": version},
	}).Set(1)
	m := &Metrics{
		registry: registry,
		calls: add.NewHistogramVec(prometheus.HistogramOpts{
			Name: "palisade_rpc_duration_seconds", Help: "CSI calls, by method and gRPC code.", Buckets: buckets,
		}, []string{"method", "code"}),
		refusals: add.NewCounterVec(prometheus.CounterOpts{
			Name: "palisade_refusals_total", Help: "Calls refused because a holder or a foreign client has the volume.",
		}, []string{"user"}),
		fences: add.NewHistogram(prometheus.HistogramOpts{
			Name: "palisade_fence_duration_seconds", Help: "Confirmed fences, one for each client.", Buckets: buckets,
		}),
		failovers: add.NewCounterVec(prometheus.CounterOpts{
			Name: "palisade_failovers_total", Help: "Steps of failover, by outcome.",
		}, []string{"outcome"}),
	}
	// A series that starts at 1 shows no increase, so the first event would raise no alert.
	m.refusals.WithLabelValues("holder")
	m.refusals.WithLabelValues("foreign")
	return m
}

// Handler serves the metrics.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{})
}

// Intercept times a CSI call.
func (m *Metrics) Intercept(
	ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler,
) (any, error) {
	started := time.Now()
	response, err := next(ctx, req)
	method, code := path.Base(info.FullMethod), status.Code(err).String()
	m.calls.WithLabelValues(method, code).Observe(time.Since(started).Seconds())
	return response, err
}

// Observe counts a refusal or a fence.
func (m *Metrics) Observe(event fencing.Event) {
	switch {
	case event.Kind == fencing.Fenced:
		m.fences.Observe(event.Took.Seconds())
	case event.Node == "":
		m.refusals.WithLabelValues("foreign").Inc()
	default:
		m.refusals.WithLabelValues("holder").Inc()
	}
}

// FailoverObserver starts the failover counters at zero, and returns what counts them.
func (m *Metrics) FailoverObserver() func(failover.Outcome) {
	for _, outcome := range failover.Outcomes {
		m.failovers.WithLabelValues(string(outcome))
	}
	return func(outcome failover.Outcome) { m.failovers.WithLabelValues(string(outcome)).Inc() }
}

// WatchReady reports whether the controller or the node plugin can work.
func (m *Metrics) WatchReady(component string, ready func() error) {
	promauto.With(m.registry).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "palisade_ready", Help: "1 while Ceph takes a controller's writes, and once a node has registered.",
		ConstLabels: prometheus.Labels{"component": component},
	}, func() float64 {
		if ready() != nil {
			return 0
		}
		return 1
	})
}

// WatchHeartbeats reports the age of each node's heartbeat.
func (m *Metrics) WatchHeartbeats(ages func() map[string]time.Duration) {
	age := gauge("palisade_node_heartbeat_age_seconds", "Time since this controller saw the node's last heartbeat.", "node")
	m.collect(func(samples chan<- prometheus.Metric) {
		for node, since := range ages() {
			age.send(samples, since.Seconds(), node)
		}
	})
}

// WatchSchedules reports how many claims have a snapshot schedule that works, and how many have one that fails.
func (m *Metrics) WatchSchedules(count func() (working, failing int)) {
	schedules := gauge("palisade_snapshot_schedules", "Claims that have a snapshot schedule.", "state")
	m.collect(func(samples chan<- prometheus.Metric) {
		working, failing := count()
		schedules.send(samples, float64(working), "working")
		schedules.send(samples, float64(failing), "failing")
	})
}
