package admin_test

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/test/harness"
)

const clientHost, controllerHost, node1Host = "10.0.0.2", "10.0.0.11", "10.0.0.101"

// scrape returns a driver's samples, by name and labels as it prints them.
func scrape(t *testing.T, host string) map[string]float64 {
	t.Helper()
	var conn net.Conn
	harness.Must(t, env.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(harness.Context(t), "tcp", net.JoinHostPort(host, httpPort))
		return err
	}))
	defer conn.Close()
	_, err := io.WriteString(conn, "GET /metrics HTTP/1.0\r\n\r\n")
	harness.Must(t, err)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	harness.Must(t, err)
	defer response.Body.Close()
	samples := map[string]float64{}
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if series, value, _ := strings.Cut(lines.Text(), " "); strings.HasPrefix(series, "palisade_") {
			samples[series], err = strconv.ParseFloat(value, 64)
			harness.Must(t, err)
		}
	}
	return samples
}

func TestMetrics(t *testing.T) {
	before, nodeBefore := scrape(t, controllerHost), scrape(t, node1Host)
	v, foreign := blockVolume(t), blockVolume(t)
	v.Attach(node1)
	harness.WantCode(t, v.Publish(node2), codes.FailedPrecondition)
	harness.Must(t, v.Unpublish(node1))
	openByHand(t, foreign)
	harness.WantCode(t, foreign.Publish(node2), codes.FailedPrecondition)
	harness.WantCode(t, foreign.Delete(), codes.FailedPrecondition)

	after, nodeAfter := scrape(t, controllerHost), scrape(t, node1Host)
	for series, want := range map[string]float64{
		`palisade_rpc_duration_seconds_count{code="OK",method="CreateVolume"}`:                            2,
		`palisade_rpc_duration_seconds_count{code="FailedPrecondition",method="ControllerPublishVolume"}`: 2,
		`palisade_refusals_total{user="holder"}`:                                                          1,
		`palisade_refusals_total{user="foreign"}`:                                                         2,
		`palisade_fence_duration_seconds_count`:                                                           1,
	} {
		if got := after[series] - before[series]; got != want {
			t.Errorf("%s rose by %g, want %g", series, got, want)
		}
	}
	for _, series := range []string{`palisade_ready{component="controller"}`, `palisade_node_heartbeat_age_seconds{node="node-2"}`, `palisade_fence_duration_seconds_sum`} {
		if after[series] <= 0 {
			t.Errorf("%s is missing or zero", series)
		}
	}
	const staged = `palisade_rpc_duration_seconds_count{code="OK",method="NodeStageVolume"}`
	if nodeAfter[staged]-nodeBefore[staged] != 1 || nodeAfter[`palisade_ready{component="node"}`] != 1 {
		t.Errorf("node-1 does not show one staging, and that it is ready: %v", nodeAfter)
	}
}
