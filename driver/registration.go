package driver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"

	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// registrar does the work of the node-driver-registrar sidecar. The kubelet watches a folder for sockets, and asks
// each where its plugin is. It does so again when it restarts, and after a failure.
type registrar struct {
	registration.UnimplementedRegistrationServer
	driver, socket string

	mu      sync.Mutex
	problem error
}

// register announces the CSI socket, which must have the same path for the kubelet, until stop is called.
func register(ctx context.Context, dir, driver, socket string) (r *registrar, stop func(), err error) {
	listener, err := listen(ctx, filepath.Join(dir, driver+"-reg.sock"))
	if err != nil {
		return nil, nil, fmt.Errorf("register with the kubelet in --registration-dir: %w", err)
	}
	r = &registrar{driver: driver, socket: socket, problem: fmt.Errorf("the kubelet has not found the plugin in %s yet", dir)}
	server := grpc.NewServer()
	registration.RegisterRegistrationServer(server, r)
	go func() { _ = server.Serve(listener) }() // It ends only with stop.
	return r, server.Stop, nil
}

func (r *registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: r.driver, Endpoint: r.socket, SupportedVersions: []string{"1.0.0"}}, nil
}

func (r *registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.problem = nil; status.GetPluginRegistered() {
		slog.Info("registered with the kubelet")
	} else {
		r.problem = errors.New("the kubelet refused the plugin: " + status.GetError())
		slog.Error("not registered", "error", r.problem)
	}
	return &registration.RegistrationStatusResponse{}, nil
}

// ready returns why the kubelet cannot use the plugin, or nil.
func (r *registrar) ready() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.problem
}
