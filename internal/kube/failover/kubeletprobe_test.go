package failover

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// isolated runs the test again in a network namespace of its own, and reports whether this is that run.
func isolated(t *testing.T) bool {
	t.Helper()
	const variable = "PALISADE_TEST_ISOLATED"
	if os.Getenv(variable) != "" {
		return true
	}
	again := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	again.Env, again.SysProcAttr = append(os.Environ(), variable+"=1"), &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET}
	if out, err := again.CombinedOutput(); err != nil {
		t.Errorf("in a network namespace, which needs root: %v\n%s", err, out)
	}
	return false
}

// A probedMachine is the loopback interface of a test's own network namespace. Its link starts down.
type probedMachine struct {
	*testing.T
	probe   *kubeletProbe
	kubelet net.Listener
}

var probedAddress = netip.MustParseAddrPort("127.0.0.1:10250")

func (m *probedMachine) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

func (m *probedMachine) setLink(state string) {
	m.must(exec.CommandContext(m.Context(), "ip", "link", "set", "lo", state).Run())
}

func (m *probedMachine) startProbe() {
	m.probe = startKubeletProbe(m.Context(), probedAddress, kubeletDialer.DialContext, slog.Default())
}

// boot returns the probe's connection. It starts the probe, unless that is running.
func (m *probedMachine) boot() net.Conn {
	m.setLink("up")
	var err error
	m.kubelet, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(probedAddress))
	m.must(err)
	if m.probe == nil {
		m.startProbe()
	}
	return m.accept()
}

func (m *probedMachine) accept() net.Conn {
	conn, err := m.kubelet.Accept()
	m.must(err)
	m.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (m *probedMachine) stopKubelet(conn net.Conn) {
	m.must(m.kubelet.Close())
	m.must(conn.Close())
}

func (m *probedMachine) await(what string, silent bool) {
	m.Helper()
	for began := time.Now(); (m.probe.machine().Silent > 0) != silent; time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			m.Fatalf("%s, and is silent for %s", what, m.probe.machine().Silent)
		}
	}
}

func (m *probedMachine) wantNoSilence(what string) {
	m.Helper()
	for began := time.Now(); time.Since(began) < 3*keepAliveInterval; time.Sleep(10 * time.Millisecond) {
		if m.probe.machine().Silent > 0 {
			m.Fatalf("%s, and counts as silent", what)
		}
	}
}

// The kernel's keepalives take real seconds, so all scenarios run at once, whatever -parallel is.
func TestAKubeletProbeFollowsTheMachineAndNotItsKubeletAsRoot(t *testing.T) {
	t.Parallel()
	var scenarios sync.WaitGroup
	defer scenarios.Wait()
	scenario := func(name string, script func(*probedMachine)) {
		scenarios.Go(func() {
			t.Run(name, func(t *testing.T) {
				if isolated(t) {
					script(&probedMachine{T: t})
				}
			})
		})
	}
	scenario("never reached", func(m *probedMachine) {
		m.startProbe()
		m.wantNoSilence("the machine was never reached")
	})
	scenario("steadily up", func(m *probedMachine) {
		m.boot()
		m.wantNoSilence("the machine is up")
	})
	scenario("cut off and back", func(m *probedMachine) {
		m.boot()
		m.setLink("down")
		m.await("the machine is cut off", true)
		m.setLink("up")
		m.accept()
		m.await("the machine is back", false)
	})
	scenario("kubelet stopped", func(m *probedMachine) {
		m.stopKubelet(m.boot())
		m.wantNoSilence("only the kubelet has stopped")
	})
	scenario("reached late and cut off with no kubelet", func(m *probedMachine) {
		m.startProbe()
		m.stopKubelet(m.boot())
		m.setLink("down")
		m.await("the machine is cut off without its kubelet", true)
	})
}

// deadConn is a connection whose keepalive goes unanswered after a while.
type deadConn struct {
	net.Conn
	after time.Duration
}

func (c deadConn) Read([]byte) (int, error) {
	time.Sleep(c.after)
	return 0, syscall.ETIMEDOUT
}

func (deadConn) Close() error { return nil }

func TestAMachineIsSilentFromItsFirstUnansweredPacket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		var dials atomic.Int64
		dial := func(context.Context, string, string) (net.Conn, error) {
			dials.Add(1)
			switch now := time.Since(began); {
			case now == seconds(5):
				return deadConn{after: seconds(10)}, nil
			case now >= seconds(200) && now < seconds(300):
				return nil, syscall.ECONNREFUSED
			}
			return nil, syscall.EHOSTUNREACH
		}
		probe := startKubeletProbe(t.Context(), probedAddress, dial, slog.New(slog.DiscardHandler))
		at := func(second int, what string, want Machine) {
			t.Helper()
			time.Sleep(time.Until(began.Add(seconds(second))))
			synctest.Wait()
			if got := probe.machine(); got != want {
				t.Errorf("%s: got %+v, want %+v", what, got, want)
			}
		}
		at(4, "never reached", Machine{})
		at(14, "connected", Machine{Answers: true})
		at(15, "a keepalive was lost", Machine{Silent: seconds(1)})
		at(100, "still cut off", Machine{Silent: seconds(86)})
		dials.Store(0)
		at(199, "long cut off", Machine{Silent: seconds(185)})
		if n := dials.Load(); n != 9 {
			t.Errorf("a machine that is long gone was dialled %d times in 99 s", n)
		}
		at(299, "back with no kubelet", Machine{Answers: true})
		at(303, "cut off with no kubelet", Machine{Silent: seconds(3)})
	})
}

func TestOnlyANodesOwnAddressIsCalled(t *testing.T) {
	for address, want := range map[string]string{
		"192.0.2.1": "192.0.2.1:10250", "2001:db8::1": "[2001:db8::1]:10250",
		"127.0.0.1": "", "169.254.0.1": "", "0.0.0.0": "", "node.example": "",
	} {
		node := &corev1.Node{}
		node.Status.DaemonEndpoints.KubeletEndpoint.Port = 10250
		node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeExternalIP, Address: "198.51.100.1"}, {Type: corev1.NodeInternalIP, Address: address}}
		if got, known := kubeletOf(node); known != (want != "") || known && got.String() != want {
			t.Errorf("for %s: got %s, want %q", address, got, want)
		}
	}
}
