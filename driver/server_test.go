package driver

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want an error with %q", err, part)
	}
}

// socketDir is shorter than t.TempDir, as the path of a socket may have only 107 bytes.
func socketDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "csi")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func dial(t *testing.T, socket string, options ...grpc.DialOption) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient("unix:"+socket, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// serve runs a server until the test ends, and returns its socket once it answers.
func serve(t *testing.T, server Server) string {
	t.Helper()
	if server.Ready == nil {
		server.Ready = func() error { return nil }
	}
	socket := filepath.Join(socketDir(t), "csi.sock")
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := server.Serve(t.Context(), "unix://"+socket); err != nil {
			t.Error(err)
		}
	}()
	t.Cleanup(func() { <-ended })
	for probe(t.Context(), socket) != nil {
		select {
		case <-ended:
			t.FailNow()
		case <-time.After(time.Millisecond):
		}
	}
	return socket
}

func TestIdentity(t *testing.T) {
	var cephIsDown atomic.Bool
	identity := csi.NewIdentityClient(dial(t, serve(t, Server{Name: DefaultName, Version: "1.2.3", Ready: downIf(&cephIsDown)})))

	info, err := identity.GetPluginInfo(t.Context(), &csi.GetPluginInfoRequest{})
	if err != nil || info.GetName() != "palisade.rbd.csi" || info.GetVendorVersion() != "1.2.3" {
		t.Errorf("got %v, %v", info, err)
	}
	capabilities, err := identity.GetPluginCapabilities(t.Context(), &csi.GetPluginCapabilitiesRequest{})
	must(t, err)
	if !slices.ContainsFunc(capabilities.GetCapabilities(), func(c *csi.PluginCapability) bool {
		return c.GetService().GetType() == csi.PluginCapability_Service_CONTROLLER_SERVICE
	}) {
		t.Errorf("a socket with no controller must still describe the whole driver: got %v", capabilities)
	}
	for _, down := range []bool{false, true} {
		cephIsDown.Store(down)
		answer, err := identity.Probe(t.Context(), &csi.ProbeRequest{})
		if err != nil || answer.GetReady().GetValue() == down {
			t.Errorf("with Ceph down = %t: got %v, %v", down, answer, err)
		}
	}
}

func downIf(down *atomic.Bool) func() error {
	return func() error {
		if down.Load() {
			return errors.New("no monitor answers")
		}
		return nil
	}
}

func freeAddress(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, listener.Close())
	return listener.Addr().String()
}

func wantHTTP(t *testing.T, url string, code int, part string) string {
	t.Helper()
	response, err := http.Get(url)
	must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	must(t, err)
	if response.StatusCode != code || !strings.Contains(string(body), part) {
		t.Errorf("%s: got %d %q, want %d with %q", url, response.StatusCode, body, code, part)
	}
	return string(body)
}

func TestReadinessFollowsCephAndLivenessTheSocket(t *testing.T) {
	var cephIsDown atomic.Bool
	address := freeAddress(t)
	metrics := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "palisade_ready 1") })
	socket := serve(t, Server{Ready: downIf(&cephIsDown), HTTPAddress: address, Metrics: metrics})
	url := "http://" + address
	wantHTTP(t, url+"/readyz", http.StatusOK, "ok")
	wantHTTP(t, url+"/metrics", http.StatusOK, "palisade_ready 1")
	wantHTTP(t, url+"/debug/pprof/", http.StatusNotFound, "")

	cephIsDown.Store(true)
	wantHTTP(t, url+"/readyz", http.StatusServiceUnavailable, "no monitor answers")
	wantHTTP(t, url+"/healthz", http.StatusOK, "ok")

	must(t, os.Remove(socket))
	wantHTTP(t, url+"/healthz", http.StatusServiceUnavailable, "")
}

func TestANodeKeepsCephsReasonToItself(t *testing.T) {
	var cephIsDown atomic.Bool
	address := freeAddress(t)
	_, port, _ := net.SplitHostPort(address)
	// The chart puts the node's address in brackets, of whichever family it is.
	serve(t, Server{Ready: downIf(&cephIsDown), Node: csi.UnimplementedNodeServer{}, HTTPAddress: "[127.0.0.1]:" + port})
	url := "http://" + address + "/readyz"
	wantHTTP(t, url, http.StatusOK, "ok")
	cephIsDown.Store(true)
	if body := wantHTTP(t, url, http.StatusServiceUnavailable, "log says why"); strings.Contains(body, "monitor") {
		t.Errorf("a stranger is told %q", body)
	}
}

func TestATakenHTTPAddressIsAnErrorAndLeavesNoSocket(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer taken.Close()
	dir := socketDir(t)
	server := Server{Name: DefaultName, HTTPAddress: taken.Addr().String()}
	wantError(t, server.Serve(t.Context(), filepath.Join(dir, "csi.sock")), "--http-address")
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}

func TestOnlyTheSocketOfADeadProcessIsReplaced(t *testing.T) {
	dir := socketDir(t)
	refused := func(endpoint, why string) {
		t.Helper()
		_, err := listen(t.Context(), endpoint)
		wantError(t, err, why)
	}
	refused("", "allowed is a Unix socket")
	refused("tcp://127.0.0.1:0", "allowed is a Unix socket")
	file := filepath.Join(dir, "file")
	must(t, os.WriteFile(file, nil, 0o600))
	refused(file, "is not a socket")

	socket := filepath.Join(dir, "new", "csi.sock")
	first, err := listen(t.Context(), socket)
	must(t, err)
	refused("unix:"+socket, "another process serves")
	first.(*net.UnixListener).SetUnlinkOnClose(false)
	must(t, first.Close())
	second, err := listen(t.Context(), "unix://"+socket)
	must(t, err)
	must(t, second.Close())
}

// fakeController answers a unary and a streaming call with one function.
type fakeController struct {
	csi.UnimplementedControllerServer
	csi.UnimplementedSnapshotMetadataServer
	handle func(context.Context) error
}

func (f fakeController) DeleteVolume(ctx context.Context, _ *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return &csi.DeleteVolumeResponse{}, f.handle(ctx)
}

func (f fakeController) GetMetadataAllocated(
	_ *csi.GetMetadataAllocatedRequest, stream csi.SnapshotMetadata_GetMetadataAllocatedServer,
) error {
	return f.handle(stream.Context())
}
