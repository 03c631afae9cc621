// Package driver serves the CSI services over gRPC.
package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/palisade-csi/palisade/internal/kube/kubelet"
)

// DefaultName is the driver's name unless --driver-name sets another.
const DefaultName = "palisade.rbd.csi"

const drainTimeout = 10 * time.Second

// Server is one CSI endpoint: the Identity service, and the controller or node service.
type Server struct {
	Name    string
	Version string
	// Ready returns why the service cannot work just now, or nil.
	Ready func() error
	// Controller also serves group snapshots and snapshot metadata, if it has their methods.
	Controller csi.ControllerServer
	Node       csi.NodeServer
	// HTTPAddress, where set, is where /healthz and /readyz are served.
	HTTPAddress string
	// RegistrationDir, where set, is the kubelet's folder in which to register a node plugin.
	RegistrationDir string
	// KubeletMounts, if set, is told which kubelet has registered the plugin.
	KubeletMounts *kubelet.Mounts
	// Interceptors run outside the driver's own, so they see gRPC statuses.
	Interceptors []grpc.UnaryServerInterceptor
	// Idle, if set, is called a little after the start, and after each burst of calls.
	Idle func()
	// Metrics, if set, is served as /metrics on HTTPAddress.
	Metrics http.Handler
}

// Serve answers calls on a Unix socket until ctx ends.
func (s Server) Serve(ctx context.Context, endpoint string) error {
	listener, err := listen(ctx, endpoint)
	if err != nil {
		return err
	}
	stop, err := s.serveKubelet(ctx, listener.Addr().String())
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	defer stop()
	unary := append(slices.Clone(s.Interceptors), s.noteIdle(), logCall, mapErrors, shortenDeadline, recoverPanic)
	stream := append(slices.Clone(s.Interceptors), logCall, mapErrors, recoverPanic)
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(unary...), grpc.StreamInterceptor(asUnary(stream)))
	csi.RegisterIdentityServer(server, identity{server: s})
	if s.Controller != nil {
		csi.RegisterControllerServer(server, s.Controller)
	}
	if groups, ok := s.Controller.(csi.GroupControllerServer); ok {
		csi.RegisterGroupControllerServer(server, groups)
	}
	if metadata, ok := s.Controller.(csi.SnapshotMetadataServer); ok {
		csi.RegisterSnapshotMetadataServer(server, metadata)
	}
	if s.Node != nil {
		csi.RegisterNodeServer(server, s.Node)
	}
	cancelDrain := context.AfterFunc(ctx, func() { drain(server) })
	defer cancelDrain()
	slog.Info("serving", "driver", s.Name, "version", s.Version, "endpoint", endpoint)
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// drain lets running calls finish, for at most drainTimeout.
func drain(server *grpc.Server) {
	force := time.AfterFunc(drainTimeout, server.Stop)
	defer force.Stop()
	server.GracefulStop()
}

// listen replaces a socket that a dead process left behind. It refuses a live socket and any other file.
func listen(ctx context.Context, endpoint string) (net.Listener, error) {
	path := strings.TrimPrefix(strings.TrimPrefix(endpoint, "unix:"), "//")
	if path == "" || strings.Contains(path, "://") {
		return nil, fmt.Errorf("--endpoint is %q: allowed is a Unix socket, as in unix:///csi/csi.sock", endpoint)
	}
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, fmt.Errorf("--endpoint: %s exists and is not a socket", path)
		}
		if conn, err := (&net.Dialer{}).DialContext(ctx, "unix", path); err == nil {
			_ = conn.Close()
			return nil, fmt.Errorf("--endpoint: another process serves %s", path)
		}
		if err := os.Remove(path); err != nil {
			return nil, fmt.Errorf("--endpoint: %w", err)
		}
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, fmt.Errorf("--endpoint: %w", err)
	}
	return (&net.ListenConfig{}).Listen(ctx, "unix", path)
}
