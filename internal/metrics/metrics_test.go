package metrics_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/kube/failover"
	"github.com/palisade-csi/palisade/internal/metrics"
	"github.com/palisade-csi/palisade/internal/volume"
)

func wantSamples(t *testing.T, m *metrics.Metrics, samples ...string) {
	t.Helper()
	response := httptest.NewRecorder()
	m.Handler().ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	lines := strings.Split(response.Body.String(), "\n")
	for _, sample := range samples {
		if !slices.Contains(lines, sample) {
			t.Errorf("the scrape (status %d) lacks %s", response.Code, sample)
		}
	}
}

func TestCountersStartAtZeroSoThatTheFirstEventAlerts(t *testing.T) {
	m := metrics.New("1.2.3")
	m.FailoverObserver()
	wantSamples(t, m, `palisade_build_info{version="1.2.3"} 1`, `palisade_fence_duration_seconds_count 0`,
		`palisade_refusals_total{user="holder"} 0`, `palisade_refusals_total{user="foreign"} 0`,
		`palisade_failovers_total{outcome="node_failed"} 0`, `palisade_failovers_total{outcome="pod_moved"} 0`,
		`palisade_failovers_total{outcome="pod_evicted"} 0`, `palisade_failovers_total{outcome="fence_failed"} 0`)
}

func TestEachEventCountsInItsOwnSeries(t *testing.T) {
	m := metrics.New("")
	m.Observe(fencing.Event{Kind: fencing.Fenced, Took: 2 * time.Second})
	m.Observe(fencing.Event{Kind: fencing.Refused})
	m.Observe(fencing.Event{Kind: fencing.Refused, Node: "a"})
	m.Observe(fencing.Event{Kind: fencing.Refused, Node: "b"})
	m.FailoverObserver()(failover.PodMoved)
	refusal := status.Error(codes.Aborted, "busy")
	info := &grpc.UnaryServerInfo{FullMethod: "/csi.v1.Node/NodeStageVolume"}
	_, err := m.Intercept(t.Context(), nil, info, func(context.Context, any) (any, error) { return nil, refusal })
	if !errors.Is(err, refusal) {
		t.Errorf("the call's error became %v", err)
	}
	wantSamples(t, m, `palisade_fence_duration_seconds_sum 2`, `palisade_failovers_total{outcome="pod_moved"} 1`,
		`palisade_refusals_total{user="holder"} 2`, `palisade_refusals_total{user="foreign"} 1`,
		`palisade_rpc_duration_seconds_count{code="Aborted",method="NodeStageVolume"} 1`)
}

func TestGaugesAreReadAtEachScrape(t *testing.T) {
	m := metrics.New("")
	var problem error
	m.WatchReady("controller", func() error { return problem })
	// A name that is not UTF-8 must not fail the whole scrape.
	m.WatchHeartbeats(func() map[string]time.Duration { return map[string]time.Duration{"a": 3 * time.Second, "\xff": 0} })
	wantSamples(t, m, `palisade_ready{component="controller"} 1`, `palisade_node_heartbeat_age_seconds{node="a"} 3`)
	problem = errors.New("no monitor answers")
	wantSamples(t, m, `palisade_ready{component="controller"} 0`)
}

func TestAVolumesSeriesHaveNoNameFromCeph(t *testing.T) {
	m := metrics.New("")
	m.WatchVolumeIO(func(visit func(volume.Title, blockdev.Device, blockdev.IO)) {
		title := volume.Title{Pool: "fast", Image: "abc", Claim: volume.Claim{Namespace: "shop", Name: "db"}}
		visit(title, "/dev/rbd0", blockdev.IO{Read: blockdev.Requests{Bytes: 7}})
	})
	// The SHA-256 of "abc" starts so.
	wantSamples(t, m, `palisade_volume_bytes_total{claim="db",claim_namespace="shop",device="/dev/rbd0",`+
		`operation="read",volume="ba7816bf8f01"} 7`)
}
