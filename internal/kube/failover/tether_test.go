package failover

import (
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"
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

func TestATetherFollowsTheMachineAndNotItsKubelet(t *testing.T) {
	if !isolated(t) {
		return
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	setLink := func(state string) { must(exec.CommandContext(t.Context(), "ip", "link", "set", "lo", state).Run()) }
	target := netip.MustParseAddrPort("127.0.0.1:10250")
	tether := tie(t.Context(), target, slog.Default())
	await := func(what string, silent bool) {
		t.Helper()
		for began := time.Now(); (tether.silence() > 0) != silent; time.Sleep(10 * time.Millisecond) {
			if time.Since(began) > time.Minute {
				t.Fatalf("%s, and is silent for %s", what, tether.silence())
			}
		}
	}
	wantNoSilence := func(what string) {
		t.Helper()
		for began := time.Now(); time.Since(began) < 3*keepAliveInterval; time.Sleep(10 * time.Millisecond) {
			if tether.silence() > 0 {
				t.Fatalf("%s, and counts as silent", what)
			}
		}
	}
	wantNoSilence("the machine was never reached")

	setLink("up")
	kubelet, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(target))
	must(err)
	_, err = kubelet.Accept()
	must(err)
	wantNoSilence("the machine is up")
	setLink("down")
	await("the machine is cut off", true)
	setLink("up")
	conn, err := kubelet.Accept()
	must(err)
	await("the machine is back", false)

	must(kubelet.Close())
	must(conn.Close())
	wantNoSilence("only the kubelet has stopped")
	setLink("down")
	await("the machine is cut off without its kubelet", true)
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
