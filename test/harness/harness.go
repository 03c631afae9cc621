// Package harness is what the suites share: a lab for a package's tests, CSI
// calls as Kubernetes would make them, and ways to look at Ceph itself.
package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/palisade-csi/palisade/internal/lab"
)

// Patience bounds every call and wait. It is far more than any needs, so that a busy machine fails no test.
const Patience = 2 * time.Minute

// Env is a running lab, with connections to its drivers.
type Env struct {
	*lab.Lab
	// Options are what the lab was started with.
	Options lab.Options

	mu    sync.Mutex
	conns map[string]*grpc.ClientConn
	// extras holds each extra that has been started.
	extras sync.Map
}

// Main runs a package's tests on one lab, which it stores in env. Configure may be nil.
func Main(m *testing.M, env **Env, configure func(*lab.Options)) int {
	started, err := up(configure)
	if err != nil {
		fmt.Fprintln(os.Stderr, "the lab did not start:", err)
		return 1
	}
	*env = started
	code := m.Run()
	if err := started.down(code != 0); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return code
}

// Start gives one test a lab of its own. Configure may be nil.
func Start(t testing.TB, configure func(*lab.Options)) *Env {
	t.Helper()
	env, err := up(configure)
	Must(t, err)
	t.Cleanup(func() { Must(t, env.down(t.Failed())) })
	return env
}

func up(configure func(*lab.Options)) (*Env, error) {
	dir, err := os.MkdirTemp("", "palisade-")
	if err != nil {
		return nil, err
	}
	env := &Env{conns: map[string]*grpc.ClientConn{}}
	if env.Options, err = lab.TestOptions(dir); err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	if configure != nil {
		configure(&env.Options)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 3*Patience)
	defer cancel()
	env.Lab, err = lab.Up(ctx, env.Options)
	return env, err
}

// down ends the lab and checks its logs, which it keeps if anything failed.
func (e *Env) down(failed bool) error {
	for _, conn := range e.conns {
		_ = conn.Close()
	}
	keys := []string{Passphrase}
	for _, name := range []string{lab.Controller, lab.NodeName(1), lab.ClientHost} {
		if key, err := e.Key(name); err == nil {
			keys = append(keys, strings.TrimSpace(key.UserKey))
		}
	}
	if err := errors.Join(e.Down(context.Background()), e.checkLogs(keys)); err != nil || failed {
		fmt.Fprintln(os.Stderr, "the lab's logs are in", filepath.Dir(e.LogPath(lab.Controller)))
		return err
	}
	return os.RemoveAll(e.Dir())
}

// checkLogs fails the run if any driver raced, panicked or logged a key.
func (e *Env) checkLogs(keys []string) error {
	paths, err := filepath.Glob(filepath.Join(filepath.Dir(e.LogPath(lab.Controller)), "*.log"))
	for _, path := range paths {
		log, readErr := os.ReadFile(path)
		err = errors.Join(err, readErr)
		for _, sign := range []string{"DATA RACE", "panic: ", "SIGSEGV", "SIGABRT"} {
			if strings.Contains(string(log), sign) {
				err = errors.Join(err, fmt.Errorf("%s has %q", path, sign))
			}
		}
		for _, key := range keys {
			if strings.Contains(string(log), key) {
				err = errors.Join(err, fmt.Errorf("%s has a key", path))
			}
		}
	}
	return err
}

// Conn returns the connection to a driver.
func (e *Env) Conn(name string) *grpc.ClientConn {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.conns[name] == nil {
		conn, err := e.Dial(name)
		if err != nil {
			panic(err) // it connects lazily, so only a malformed name gets here
		}
		e.conns[name] = conn
	}
	return e.conns[name]
}

// Controller returns the service of the first controller.
func (e *Env) Controller() csi.ControllerClient { return e.ControllerAt(lab.Controller) }

// ControllerAt returns the service of a controller, or of a driver from StartDriver.
func (e *Env) ControllerAt(name string) csi.ControllerClient {
	return csi.NewControllerClient(e.Conn(name))
}

// NodeService returns the service of a node plugin.
func (e *Env) NodeService(name string) csi.NodeClient { return csi.NewNodeClient(e.Conn(name)) }

// Break applies a fault or its cure.
func (e *Env) Break(t testing.TB, kind lab.FaultKind, target string) {
	t.Helper()
	Must(t, e.Fault(Context(t), kind, target))
}

// Extra starts one more driver for the length of a test, and waits until it has reached Ceph.
// Calling it again with the same name starts the driver anew.
func (e *Env) Extra(t testing.TB, driver lab.Driver) {
	t.Helper()
	Must(t, e.StartDriver(Context(t), driver))
	// Once, so that it outlasts the volumes that were made since its first start.
	if _, again := e.extras.LoadOrStore(extra{t, driver.Name}, true); !again {
		t.Cleanup(func() { Must(t, e.StopDriver(Context(t), driver.Name)) })
	}
	if driver.Node {
		Must(t, os.MkdirAll(e.Node(driver.Name).Scratch, 0o755))
	}
	Must(t, e.AwaitReady(Context(t), driver.Name))
	e.Conn(driver.Name).ResetConnectBackoff()
}

type extra struct {
	test testing.TB
	name string
}

// KillAt has a driver kill itself when it next reaches a failpoint.
func (e *Env) KillAt(t testing.TB, driver, failpoint string) {
	t.Helper()
	e.arm(t, driver, failpoint, "kill")
}

// AwaitDeath waits for a driver to exit.
func (e *Env) AwaitDeath(t testing.TB, driver string) {
	t.Helper()
	Eventually(t, driver+" to die", func() error {
		alive, err := e.DriverAlive(Context(t), driver)
		if alive {
			return errors.New("it is alive")
		}
		return err
	})
}

// PauseAt has a driver wait at a failpoint. Reached waits until it does, and resume lets it go on.
func (e *Env) PauseAt(t testing.TB, driver, failpoint string) (reached, resume func()) {
	t.Helper()
	path := e.arm(t, driver, failpoint, "pause")
	reached = func() {
		t.Helper()
		Eventually(t, driver+" to reach "+failpoint, func() error { return os.Remove(path + ".reached") })
	}
	return reached, func() { _ = os.Remove(path) }
}

func (e *Env) arm(t testing.TB, driver, failpoint, order string) string {
	t.Helper()
	path := filepath.Join(e.FailpointDir(driver), failpoint)
	Must(t, os.WriteFile(path, []byte(order), 0o644))
	t.Cleanup(func() { _, _ = os.Remove(path), os.Remove(path+".reached") })
	return path
}
