package failover

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	keepAliveInterval = time.Second
	// A machine that has missed slowAfter questions in a row is off or behind a firewall, and is asked less often.
	slowAfter    = 60
	slowInterval = 10 * time.Second
)

// A tether is a connection to a kubelet's port that carries nothing but TCP keepalives. The node's kernel answers
// them, or refuses the connection, whatever its kubelet and its plugin are doing. So a tether shows in seconds that
// a machine has gone, where a Lease, which is renewed every 10 s, cannot.
type tether struct {
	target netip.AddrPort
	untie  context.CancelFunc
	// silentSince is when the first question that got no answer was sent. It is nil while the machine answers, and
	// until it first has.
	silentSince atomic.Pointer[time.Time]
	// answers is set while the latest question was answered.
	answers atomic.Bool
}

func tie(ctx context.Context, target netip.AddrPort, log *slog.Logger) *tether {
	t := &tether{target: target}
	ctx, t.untie = context.WithCancel(ctx)
	go t.run(ctx, log)
	return t
}

// silence returns for how long a machine that used to answer has not.
func (t *tether) silence() time.Duration {
	if since := t.silentSince.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

func (t *tether) run(ctx context.Context, log *slog.Logger) {
	dialer := net.Dialer{
		Timeout:         keepAliveInterval,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: keepAliveInterval, Interval: keepAliveInterval, Count: 1},
	}
	everAnswered, misses := false, 0
	for ctx.Err() == nil {
		asked := time.Now()
		next := asked.Add(keepAliveInterval)
		conn, err := dialer.DialContext(ctx, "tcp", t.target.String())
		if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
			t.silentSince.Store(nil)
			t.answers.Store(true)
			everAnswered, misses = true, 0
		}
		if err == nil {
			err = hold(ctx, conn)
			asked = time.Now().Add(-keepAliveInterval)
		}
		if err != nil && !errors.Is(err, syscall.ECONNREFUSED) {
			if misses++; everAnswered {
				t.silentSince.CompareAndSwap(nil, &asked)
				t.answers.Store(false)
			}
		}
		if misses == slowAfter {
			log.Warn("the kubelet's port does not answer: if the node is alive, let the controller reach it, or its failover will be slower",
				"address", t.target, "error", err)
		}
		if misses >= slowAfter {
			next = next.Add(slowInterval)
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(next)):
		}
	}
}

// hold returns when the connection ends, with nil if the other side closed it.
func hold(ctx context.Context, conn net.Conn) error {
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) && !errors.Is(err, syscall.ECONNRESET) {
		return err
	}
	return nil
}

// kubeletOf returns where a node says that its kubelet listens. Loopback and link-local addresses are not the node's.
func kubeletOf(node *corev1.Node) (netip.AddrPort, bool) {
	port := uint16(node.Status.DaemonEndpoints.KubeletEndpoint.Port)
	for _, address := range node.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); address.Type == corev1.NodeInternalIP && err == nil && ip.IsGlobalUnicast() {
			return netip.AddrPortFrom(ip, port), port != 0
		}
	}
	return netip.AddrPort{}, false
}

// tethers are by node name.
type tethers map[string]*tether

// follow leaves one tether to each of the nodes, and no other.
func (all tethers) follow(ctx context.Context, nodes []*corev1.Node, log *slog.Logger) {
	targets := map[string]netip.AddrPort{}
	for _, node := range nodes {
		if target, known := kubeletOf(node); known {
			targets[node.Name] = target
		}
	}
	for name, t := range all {
		if t.target != targets[name] {
			t.untie()
			delete(all, name)
		}
	}
	for name, target := range targets {
		if all[name] == nil {
			all[name] = tie(ctx, target, log.With("node", name))
		}
	}
}
