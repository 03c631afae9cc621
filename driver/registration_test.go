package driver

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// The kubelet's folder in these tests has no "plugins", so the check of mounts ends before it mounts anything.
func registryIn(kubeletDir string) string { return filepath.Join(kubeletDir, "plugins_registry") }

func TestReadinessSaysHowFarRegistrationHasCome(t *testing.T) {
	log, kubeletDir, address := captureLog(t, slog.LevelInfo), socketDir(t), freeAddress(t)
	socket := serve(t, Server{Name: "d", RegistrationDir: registryIn(kubeletDir), HTTPAddress: address})
	unready := func(why string) {
		t.Helper()
		wantHTTP(t, "http://"+address+"/readyz", http.StatusServiceUnavailable, why)
	}
	unready("the kubelet has not found the plugin")

	// This kubelet has another name for its folder than the plugin has.
	itsDir := filepath.Join(kubeletDir, "other")
	authority := grpc.WithAuthority(url.PathEscape(filepath.Join(registryIn(itsDir), "d-reg.sock")))
	kubelet := registration.NewRegistrationClient(dial(t, filepath.Join(registryIn(kubeletDir), "d-reg.sock"), authority))
	info, err := kubelet.GetInfo(t.Context(), &registration.InfoRequest{})
	if err != nil || info.GetType() != registration.CSIPlugin || info.GetName() != "d" || info.GetEndpoint() != socket {
		t.Fatalf("got %v, %v", info, err)
	}
	if want := fmt.Sprintf("kubeletDir=%s kubeletPID=%d", itsDir, os.Getpid()); !strings.Contains(log(), want) {
		t.Errorf("%q is missing from:\n%s", want, log())
	}
	unready("has not finished registering it")

	_, err = kubelet.NotifyRegistrationStatus(t.Context(), &registration.RegistrationStatus{PluginRegistered: true})
	must(t, err)
	unready("the plugin's mounts do not reach the kubelet, whose folder is " + itsDir)
}

func register(t *testing.T) *registrar {
	t.Helper()
	r, stop, err := Server{Name: "d", RegistrationDir: registryIn(socketDir(t))}.register(t.Context(), "csi.sock")
	must(t, err)
	t.Cleanup(stop)
	return r
}

func TestARemovedRegistrationSocketIsMadeAgain(t *testing.T) {
	r := register(t)
	r.noteStatus(&registration.RegistrationStatus{PluginRegistered: true})
	must(t, os.Remove(r.socket))
	r.retryIfDue(t.Context())
	wantError(t, r.ready(), "the kubelet has dropped the plugin")
	_, err := registration.NewRegistrationClient(dial(t, r.socket)).GetInfo(t.Context(), &registration.InfoRequest{})
	must(t, err)
}

func TestARefusalIsRetriedWithANewSocket(t *testing.T) {
	r := register(t)
	r.noteStatus(&registration.RegistrationStatus{Error: "no CSINode"})
	r.mu.Lock()
	refusedListener := r.listener
	r.retryAt = time.Time{}
	r.mu.Unlock()
	r.retryIfDue(t.Context())

	_, err := registration.NewRegistrationClient(dial(t, r.socket)).GetInfo(t.Context(), &registration.InfoRequest{})
	must(t, err)
	wantError(t, r.ready(), "the kubelet refused the plugin, which will try again: no CSINode")
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listener == refusedListener {
		t.Error("the socket is the old one, which a kubelet does not ask again")
	}
}
