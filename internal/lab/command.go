package lab

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/lab/netns"
	"github.com/palisade-csi/palisade/internal/lab/proc"
)

// Command returns a command that runs on the lab's network, where ceph, rbd, rados and palisade work with no flags,
// as the Ceph admin.
func (l *Lab) Command(ctx context.Context, argv ...string) *exec.Cmd {
	cmd := l.commandOn(ctx, ClientHost, argv...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "CEPH_") })
	cmd.Env = append(cmd.Env,
		"CEPH_CONF="+l.CephConf(),
		"GORACE=halt_on_error=1",
		"PALISADE_CLUSTER_FILE="+l.ClusterFile(),
		"PALISADE_CREDENTIALS_DIR="+l.CredentialsDir(ClientHost),
		"PATH="+l.path("bin")+":"+toolPath())
	return cmd
}

// Output runs a Command and returns its standard output. An error quotes its standard error.
func (l *Lab) Output(ctx context.Context, argv ...string) (string, error) {
	return output(l.Command(ctx, argv...), argv)
}

// Do runs fn on a thread on the lab's network. A librados connection made there stays on that network, and can then be
// used from anywhere. Goroutines that fn starts are outside.
func (l *Lab) Do(fn func() error) error { return netns.Do(l.namespace(ClientHost), fn) }

// commandOn enters the host's network namespace and nothing else, so mounts stay shared with the caller.
func (l *Lab) commandOn(ctx context.Context, host string, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "nsenter", append([]string{"--net=" + l.namespace(host), "--"}, argv...)...)
	cmd.Env = []string{"PATH=" + toolPath()}
	cmd.WaitDelay = 30 * time.Second // it also bounds the reading of output, which a busy machine holds up
	return cmd
}

// startDaemon starts a process that outlives the caller, and records it under name.
func (l *Lab) startDaemon(ctx context.Context, host, name string, argv ...string) error {
	cmd := l.commandOn(context.WithoutCancel(ctx), host, argv...)
	cmd.Dir = l.path()
	p, err := proc.Start(cmd, l.LogPath(name))
	if err != nil {
		return fmt.Errorf("start %s: %w", name, err)
	}
	return p.Save(l.pidFile(name))
}

func (l *Lab) pidFile(name string) string { return l.path("pids", name) }

func (l *Lab) daemon(name string) proc.Process { return proc.Load(l.pidFile(name)) }

// toolPath adds the folders of ip and mkfs, which sudo and cron can leave out.
func toolPath() string {
	return strings.TrimPrefix(os.Getenv("PATH")+":/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin", ":")
}

func output(cmd *exec.Cmd, argv []string) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, strings.TrimSpace(stderr.String()))
	}
	return string(stdout), err
}

// poll calls try until it is done or fails.
func poll(ctx context.Context, what string, try func() (done bool, err error)) error {
	for {
		if done, err := try(); done || (err != nil && ctx.Err() == nil) {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", what, context.Cause(ctx))
		case <-time.After(25 * time.Millisecond):
		}
	}
}

// withLog adds the end of a daemon's log to an error about it.
func (l *Lab) withLog(name string, err error) error {
	if err == nil {
		return nil
	}
	text, _ := os.ReadFile(l.LogPath(name))
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	return fmt.Errorf("%w\n%s ends:\n  %s", err, l.LogPath(name), strings.Join(lines[max(0, len(lines)-8):], "\n  "))
}
