// Package monitoring_test has a real Prometheus watch a lab, with the chart's alerts and dashboard.
package monitoring_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
	"github.com/palisade-csi/palisade/test/prometheus"
)

const (
	chart               = "../../deploy/chart"
	node1, node2, node3 = "node-1", "node-2", "node-3"
)

// Their causes need Kubernetes. TestFirstHour sees the first two fire, and TestBundledCeph the series of the others rise.
var alertsOfKubernetes = []string{
	"PalisadeFailedOver", "PalisadeSnapshotScheduleFailing", "PalisadeCephDegraded", "PalisadeCephNearlyFull",
}

type watchedLab struct {
	*h.Env
	prometheus *prometheus.Server
	fired      []string
}

func TestAlertsAndDashboard(t *testing.T) {
	env := h.Start(t, func(o *lab.Options) { o.DriverArgs = append(o.DriverArgs, "--http-address=:9818") })
	w := &watchedLab{Env: env, prometheus: prometheus.Start(t, env.Command, chart, "10.0.0.11:9818", "10.0.0.101:9818")}
	h.Eventually(t, "a healthy lab to be scraped, and to raise no alert", func() error {
		return w.prometheus.Has(`count(palisade_pool_stored_bytes) and count(palisade_ready == 1) == 2 unless count(ALERTS)`)
	})
	// Its alert takes a minute, which the other steps use.
	env.Break(t, lab.Kill, node3)

	t.Run("refusals and fences", w.refusalsAndFences)
	t.Run("a pool fills", w.poolFills)
	t.Run("dashboard", w.dashboard)
	w.provoke(t, "PalisadeNodeSilent", func() {})
	env.Break(t, lab.Kill, lab.Controller)
	w.provoke(t, "PalisadeNoController", func() {})

	for _, alert := range w.prometheus.Alerts {
		if !slices.Contains(w.fired, alert) && !slices.Contains(alertsOfKubernetes, alert) {
			t.Errorf("no test has seen %s fire", alert)
		}
	}
}

// provoke repeats a cause, as Kubernetes repeats a call, until the alert fires.
func (w *watchedLab) provoke(t *testing.T, alert string, cause func()) {
	t.Helper()
	h.Eventually(t, alert+" to fire", func() error {
		cause()
		time.Sleep(500 * time.Millisecond)
		return w.prometheus.Fires(alert)
	})
	w.fired = append(w.fired, alert)
}

func (w *watchedLab) wantQuiet(t *testing.T, alerts ...string) {
	t.Helper()
	series, err := w.prometheus.Query(fmt.Sprintf(`ALERTS{alertname=~%q}`, strings.Join(alerts, "|")))
	if err != nil || len(series) > 0 {
		t.Fatalf("got %v and %v before their cause", series, err)
	}
}

func (w *watchedLab) refusalsAndFences(t *testing.T) {
	claim := h.Claim{Capability: h.Block(h.RWO)}
	held, locked := w.Create(t, claim), w.Create(t, claim)
	held.Attach(node1)
	w.provoke(t, "PalisadeVolumeContended", func() { h.WantCode(t, held.Publish(node2), codes.FailedPrecondition) })

	w.wantQuiet(t, "PalisadeForeignClient", "PalisadeCallsFailing", "PalisadeFenceUnconfirmed")
	w.Run(t, "rbd", "lock", "add", locked.Image(), "backup")
	w.provoke(t, "PalisadeForeignClient", func() { h.WantCode(t, locked.Publish(node2), codes.FailedPrecondition) })
	w.Run(t, "rbd", "lock", "rm", locked.Image(), "backup", locked.Locks()[0].Locker)

	weak, err := w.NewKey(h.Context(t), "weak", "allow r", lab.OSDCaps(lab.Pools()...))
	h.Must(t, err)
	strong, err := w.Key(lab.Controller)
	h.Must(t, errors.Join(err, w.SetKey(lab.Controller, weak)))
	for _, alert := range []string{"PalisadeFenceUnconfirmed", "PalisadeCallsFailing"} {
		w.provoke(t, alert, func() { h.WantCode(t, held.Unpublish(node1), codes.PermissionDenied) })
	}
	h.Must(t, w.SetKey(lab.Controller, strong))

	w.wantQuiet(t, "PalisadeFencesSlow")
	reached, resume := w.PauseAt(t, lab.Controller, "fence.unlocked")
	fenced := make(chan error, 1)
	go func() { fenced <- held.Unpublish(node1) }()
	reached()
	time.Sleep(11 * time.Second)
	resume()
	h.Must(t, <-fenced)
	w.provoke(t, "PalisadeFencesSlow", func() {})
}

func (w *watchedLab) poolFills(t *testing.T) {
	w.Run(t, "ceph", "osd", "pool", "set-quota", "rbd-a", "max_bytes", fmt.Sprint(25*h.MiB))
	claim := h.Claim{Size: 32 * h.MiB, Capability: h.Block(h.RWO), Parameters: map[string]string{"pool": "rbd-a"}}
	pod := w.Create(t, claim).Attach(node1)
	fill := func(from, to int) {
		for slot := from; slot < to; slot++ {
			h.Must(t, pod.Write(slot, h.Random(h.MiB)))
		}
	}
	w.wantQuiet(t, "PalisadePool.*")
	fill(0, 21)
	w.provoke(t, "PalisadePoolFilling", func() {})

	w.wantQuiet(t, "PalisadePoolAlmostFull", "PalisadePoolOvercommitted")
	claim.Size = 64 * h.MiB
	w.Create(t, claim)
	fill(21, 24)
	w.provoke(t, "PalisadePoolAlmostFull", func() {})
	w.provoke(t, "PalisadePoolOvercommitted", func() {})
}

func (w *watchedLab) dashboard(t *testing.T) {
	pod := w.Create(t, h.Claim{Capability: h.Block(h.RWO), Parameters: map[string]string{
		"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "orders",
	}}).Attach(node1)
	const written = `palisade_volume_bytes_total{claim_namespace="shop", claim="orders", operation="write"}`
	h.Eventually(t, "the volume to be scraped", func() error { return w.prometheus.Has(written) })
	h.Must(t, pod.Write(0, h.Random(h.MiB)))
	h.Eventually(t, "the write to be counted", func() error {
		return w.prometheus.Has(fmt.Sprintf("%[1]s - min_over_time(%[1]s[5m]) == %d", written, h.MiB))
	})

	text, err := os.ReadFile(chart + "/files/dashboard.json")
	h.Must(t, err)
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	h.Must(t, json.Unmarshal(text, &dashboard))
	if len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panels")
	}
	variables := strings.NewReplacer("$namespace", "shop", "$__rate_interval", "5m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			if err := w.prometheus.Has(variables.Replace(target.Expr)); err != nil {
				t.Errorf("%s: %v", panel.Title, err)
			}
		}
	}
}
