package driver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/palisade-csi/palisade/internal/kube/kubelet"
)

const (
	// The pause after a refusal doubles from firstRetry to lastRetry.
	firstRetry = time.Second
	lastRetry  = 30 * time.Second
	// statusTimeout is longer than the 2 minutes that a kubelet may take from GetInfo to its status.
	statusTimeout = 3 * time.Minute
)

// registrar does the work of the node-driver-registrar sidecar. The kubelet watches a folder for sockets, and asks
// each where its plugin is. It asks again when it restarts. Up to Kubernetes 1.34 it does not retry a failure
// unless the socket is new, so the registrar recreates the socket until the plugin is registered.
type registrar struct {
	registration.UnimplementedRegistrationServer
	driver, csiSocket string
	// socket is the registrar's own, in the kubelet's folder.
	socket string
	server *grpc.Server
	mounts *kubelet.Mounts

	mu       sync.Mutex
	listener net.Listener
	// problem is nil while the plugin is registered. Otherwise the socket is made anew at retryAt.
	problem error
	retryAt time.Time
	pause   time.Duration
}

// register announces the CSI socket, which must have the same path for the kubelet, until stop is called.
func (s Server) register(ctx context.Context, csiSocket string) (r *registrar, stop func(), err error) {
	r = &registrar{
		driver: s.Name, csiSocket: csiSocket, socket: filepath.Join(s.RegistrationDir, s.Name+"-reg.sock"),
		server: grpc.NewServer(), mounts: s.KubeletMounts, pause: firstRetry,
		problem: fmt.Errorf("the kubelet has not found the plugin in %s yet: if the kubelet is running, %s",
			s.RegistrationDir, kubelet.Advice),
	}
	if r.mounts == nil {
		r.mounts = &kubelet.Mounts{}
	}
	registration.RegisterRegistrationServer(r.server, r)
	if err := r.recreateSocket(ctx); err != nil {
		return nil, nil, fmt.Errorf("register with the kubelet in --registration-dir: %w", err)
	}
	ctx, cancel := context.WithCancel(ctx)
	var retries sync.WaitGroup
	retries.Go(func() { r.keepRegistered(ctx) })
	return r, func() {
		cancel()
		retries.Wait()
		r.server.Stop()
	}, nil
}

// recreateSocket makes the socket anew, which the kubelet takes for a new plugin.
func (r *registrar) recreateSocket(ctx context.Context) error {
	r.retryAt = time.Now().Add(lastRetry)
	if r.listener != nil {
		_ = r.listener.Close() // this removes the socket, unless somebody else has
	}
	listener, err := listen(ctx, r.socket)
	if err != nil {
		return err
	}
	r.listener = listener
	go func() { _ = r.server.Serve(callerListener{listener}) }() // It ends when the listener is closed.
	return nil
}

func (r *registrar) keepRegistered(ctx context.Context) {
	for ticks := time.Tick(firstRetry); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			r.retryIfDue(ctx)
		}
	}
}

func (r *registrar) retryIfDue(ctx context.Context) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, err := os.Lstat(r.socket); r.problem == nil && errors.Is(err, os.ErrNotExist) {
		r.problem = fmt.Errorf("%s was removed, so the kubelet has dropped the plugin", r.socket)
		r.retryAt = time.Now()
	}
	if r.problem == nil || time.Now().Before(r.retryAt) {
		return
	}
	slog.Warn("asking the kubelet again to register the plugin", "because", r.problem)
	if err := r.recreateSocket(ctx); err != nil {
		r.problem = fmt.Errorf("register with the kubelet in --registration-dir: %w", err)
	}
}

func (r *registrar) GetInfo(ctx context.Context, _ *registration.InfoRequest) (*registration.PluginInfo, error) {
	process := callingKubelet(ctx, r.socket)
	slog.Info("the kubelet has found the plugin", "kubeletDir", process.Dir, "kubeletPID", process.PID)
	r.mounts.SetProcess(process)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pause == firstRetry { // after a refusal, keep its message, which says more
		r.problem = errors.New("the kubelet has found the plugin, and has not finished registering it")
	}
	r.retryAt = time.Now().Add(statusTimeout)
	return &registration.PluginInfo{
		Type: registration.CSIPlugin, Name: r.driver, Endpoint: r.csiSocket, SupportedVersions: []string{"1.0.0"},
	}, nil
}

func (r *registrar) NotifyRegistrationStatus(
	_ context.Context, status *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	r.noteStatus(status)
	if err := r.ready(); err != nil {
		slog.Error("the plugin is not ready", "error", err)
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func (r *registrar) noteStatus(status *registration.RegistrationStatus) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if status.GetPluginRegistered() {
		r.problem, r.pause = nil, firstRetry
		slog.Info("registered with the kubelet")
		return
	}
	r.problem = errors.New("the kubelet refused the plugin, which will try again: " + status.GetError())
	r.retryAt = time.Now().Add(r.pause)
	r.pause = min(2*r.pause, lastRetry)
}

// ready returns why the kubelet cannot use the plugin, or nil.
func (r *registrar) ready() error {
	r.mu.Lock()
	problem := r.problem
	r.mu.Unlock()
	if problem != nil {
		return problem
	}
	return r.mounts.Prove(r.driver)
}
