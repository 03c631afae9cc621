// Package prometheus runs a real Prometheus with the chart's alerts, for the suites.
package prometheus

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const address = "127.0.0.1:9090"

// Command prepares a program to run in the network namespace from which the driver is reached.
type Command func(ctx context.Context, argv ...string) *exec.Cmd

// Server is a running Prometheus.
type Server struct {
	t       testing.TB
	command Command
	// Alerts are the names of the chart's alerts.
	Alerts []string
}

// Start scrapes the targets each second until the test ends. Its rules are the chart's, but each waits only 2 s.
func Start(t testing.TB, command Command, chart string, targets ...string) *Server {
	t.Helper()
	s, dir := &Server{t: t, command: command}, t.TempDir()
	shipped := filepath.Join(chart, "files", "alerts.yaml")
	if out, err := command(t.Context(), "promtool", "check", "rules", shipped).CombinedOutput(); err != nil {
		t.Fatalf("promtool, of the package prometheus, did not pass the rules: %v: %s", err, out)
	}
	rules, err := os.ReadFile(shipped)
	s.must(err)
	for _, match := range regexp.MustCompile(`alert: (\w+)`).FindAllSubmatch(rules, -1) {
		s.Alerts = append(s.Alerts, string(match[1]))
	}
	hasty := regexp.MustCompile(`(?m)^( +for:) .*$`).ReplaceAll(rules, []byte("$1 2s"))
	s.must(os.WriteFile(filepath.Join(dir, "rules.yaml"), hasty, 0o600))
	s.must(os.WriteFile(filepath.Join(dir, "config.yaml"), fmt.Appendf(nil, `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [rules.yaml]
scrape_configs: [{job_name: palisade, static_configs: [{targets: ["%s"]}]}]`, strings.Join(targets, `", "`)), 0o600))

	server := command(t.Context(), "prometheus", "--web.listen-address="+address, "--log.level=warn",
		"--config.file="+filepath.Join(dir, "config.yaml"), "--storage.tsdb.path="+filepath.Join(dir, "data"))
	server.Stderr = t.Output()
	s.must(server.Start())
	t.Cleanup(func() { _ = server.Wait() }) // the end of the test's context kills it
	return s
}

func (s *Server) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// Query returns the labels of each series that an expression gives now.
func (s *Server) Query(expression string) (series []map[string]string, _ error) {
	var stderr strings.Builder
	query := s.command(s.t.Context(), "promtool", "query", "instant", "--format=json", "http://"+address, expression)
	query.Stderr = &stderr
	out, err := query.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", expression, err, &stderr)
	}
	var samples []struct{ Metric map[string]string }
	err = json.Unmarshal(out, &samples)
	for _, sample := range samples {
		series = append(series, sample.Metric)
	}
	return series, err
}

// Has returns an error unless an expression gives a series.
func (s *Server) Has(expression string) error {
	series, err := s.Query(expression)
	if err == nil && len(series) == 0 {
		return fmt.Errorf("%s gives nothing", expression)
	}
	return err
}

// Fires returns an error unless the alert is firing.
func (s *Server) Fires(alert string) error {
	return s.Has(fmt.Sprintf(`ALERTS{alertname=%q, alertstate="firing"}`, alert))
}
