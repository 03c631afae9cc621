package driver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const httpTimeout = 5 * time.Second

// serveKubelet starts what the kubelet needs beside CSI, as far as the server has it configured: the plugin's
// registration, and the health endpoints. They run until stop is called.
func (s Server) serveKubelet(ctx context.Context, socket string) (stop func(), err error) {
	ready, unregister := s.readyInPublic, func() {}
	if s.RegistrationDir != "" {
		var r *registrar
		r, unregister, err = s.register(ctx, socket)
		if err != nil {
			return nil, err
		}
		ready = func() error { return errors.Join(s.readyInPublic(), r.ready()) }
	}
	if s.HTTPAddress == "" {
		return unregister, nil
	}
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", s.HTTPAddress)
	if err != nil {
		unregister()
		return nil, fmt.Errorf("--http-address: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", check(func(ctx context.Context) error { return probe(ctx, socket) }))
	mux.Handle("GET /readyz", check(func(context.Context) error { return ready() }))
	if s.Metrics != nil {
		mux.Handle("GET /metrics", s.Metrics)
	}
	server := &http.Server{Handler: mux, ReadHeaderTimeout: httpTimeout, IdleTimeout: time.Minute}
	go func() { _ = server.Serve(listener) }() // It ends only with stop.
	return func() { unregister(); _ = server.Close() }, nil
}

// readyInPublic is Ready for callers that nobody has authenticated. A node's port is on the host's network, and its
// reason can name monitors, users and pools. The heartbeat logs that reason.
func (s Server) readyInPublic() error {
	err := s.Ready()
	if err != nil && s.Node != nil {
		return errors.New("the node has not registered with its storage: the plugin's log says why")
	}
	return err
}

// check answers 200, or 503 with the reason.
type check func(context.Context) error

func (c check) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	ctx, cancel := context.WithTimeout(request.Context(), httpTimeout)
	defer cancel()
	if err := c(ctx); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	_, _ = fmt.Fprintln(w, "ok")
}

// probe calls the plugin the way its callers do, so it also notices a socket that was deleted.
func probe(ctx context.Context, socket string) error {
	connection, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	_, err = csi.NewIdentityClient(connection).Probe(ctx, &csi.ProbeRequest{})
	return errors.Join(err, connection.Close())
}
