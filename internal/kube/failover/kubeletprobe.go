package failover

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/stopwatch"
)

const (
	keepAliveInterval = time.Second
	// A machine that has missed slowAfter probes in a row is off or behind a firewall, and is probed less often.
	slowAfter    = 60
	slowInterval = 10 * time.Second
)

var kubeletDialer = net.Dialer{
	Timeout:         keepAliveInterval,
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: keepAliveInterval, Interval: keepAliveInterval, Count: 1},
}

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// A kubeletProbe keeps a connection to a kubelet's port that carries nothing but TCP keepalives. The node's kernel
// answers them, or refuses the connection, even while its kubelet and its plugin are down. So the probe shows within
// seconds that a machine has gone. A Lease cannot, as it is renewed only every 10 s.
type kubeletProbe struct {
	target netip.AddrPort
	stop   context.CancelFunc

	mutex sync.Mutex
	// answering starts with the machine's first answer, so a machine that never answered is not silent.
	answering stopwatch.Stopwatch[bool]
}

func startKubeletProbe(ctx context.Context, target netip.AddrPort, dial dialFunc, log *slog.Logger) *kubeletProbe {
	ctx, stop := context.WithCancel(ctx)
	p := &kubeletProbe{target: target, stop: stop}
	go p.run(ctx, dial, log)
	return p
}

// machine returns what the probe has found.
func (p *kubeletProbe) machine() Machine {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.answering.Shows(false) {
		return Machine{Silent: p.answering.Observe(false, time.Now())}
	}
	return Machine{Answers: p.answering.Shows(true)}
}

func (p *kubeletProbe) noteAnswer() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.answering.Observe(true, time.Now())
}

// noteMiss counts the silence from when the first unanswered packet was sent.
func (p *kubeletProbe) noteMiss(sent time.Time) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.answering.Shows(true) {
		p.answering.Observe(false, sent)
	}
}

func (p *kubeletProbe) run(ctx context.Context, dial dialFunc, log *slog.Logger) {
	misses := 0
	for ctx.Err() == nil {
		sent := time.Now()
		next := sent.Add(keepAliveInterval)
		conn, err := dial(ctx, "tcp", p.target.String())
		if answered(err) {
			p.noteAnswer()
			misses = 0
		}
		if err == nil {
			err = awaitClose(ctx, conn)
			sent = time.Now().Add(-keepAliveInterval) // the last keepalive
		}
		if !answered(err) {
			p.noteMiss(sent)
			misses++
		}
		if misses == slowAfter {
			log.Warn("the kubelet's port does not answer: "+
				"if the node is alive, let the controller reach it, or its failover will be slower",
				"address", p.target, "error", err)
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

// answered counts a refusal too, as it comes from the machine's kernel.
func answered(err error) bool { return err == nil || errors.Is(err, syscall.ECONNREFUSED) }

// awaitClose returns when the connection ends, with nil if the other side closed it.
func awaitClose(ctx context.Context, conn net.Conn) error {
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_, err := conn.Read(make([]byte, 1))
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
		return nil
	}
	return err
}

// kubeletOf returns where a node says that its kubelet listens. Loopback and link-local addresses are not the node's.
func kubeletOf(node *corev1.Node) (netip.AddrPort, bool) {
	port := uint16(node.Status.DaemonEndpoints.KubeletEndpoint.Port)
	for _, address := range node.Status.Addresses {
		ip, err := netip.ParseAddr(address.Address)
		if address.Type == corev1.NodeInternalIP && err == nil && ip.IsGlobalUnicast() {
			return netip.AddrPortFrom(ip, port), port != 0
		}
	}
	return netip.AddrPort{}, false
}

// kubeletProbes are by node name.
type kubeletProbes map[string]*kubeletProbe

// sync starts a probe for each of the nodes that lacks one, and stops all others.
func (all kubeletProbes) sync(ctx context.Context, nodes []*corev1.Node, log *slog.Logger) {
	targets := map[string]netip.AddrPort{}
	for _, node := range nodes {
		if target, known := kubeletOf(node); known {
			targets[node.Name] = target
		}
	}
	for name, probe := range all {
		if probe.target != targets[name] {
			probe.stop()
			delete(all, name)
		}
	}
	for name, target := range targets {
		if all[name] == nil {
			all[name] = startKubeletProbe(ctx, target, kubeletDialer.DialContext, log.With("node", name))
		}
	}
}
