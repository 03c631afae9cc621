package bundled

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	restartPause = 3 * time.Second
	// stopPatience lets four kinds of daemon stop in turn within the pod's grace period.
	stopPatience   = 10 * time.Second
	commandTimeout = 2 * time.Minute
)

// daemons are those that the agent keeps running, by name, each with the function that stops it.
type daemons map[string]func()

func (d daemons) has(name string) bool { return d[name] != nil }

// start runs a daemon, and again whenever it ends. It does nothing if the daemon has been started.
func (d daemons) start(name string, argv []string) {
	if d.has(name) {
		return
	}
	slog.Info("starting", "daemon", name)
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	d[name] = func() { cancel(); <-stopped }
	go func() {
		defer close(stopped)
		for {
			cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
			log := &quietLog{}
			cmd.Stdout, cmd.Stderr = log, log
			cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, stopPatience
			if err := cmd.Run(); ctx.Err() == nil {
				slog.Warn("a daemon has ended, and starts again", "daemon", name, "error", err)
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(restartPause):
			}
		}
	}()
}

// question matches what a daemon logs, at every level, for each command that only reads.
var question = regexp.MustCompile(`handle_command mon_command\(|log_channel\(audit\) log \[DBG\]`)

// quietLog passes a daemon's output on without the agents' questions, which would be nearly all of it.
type quietLog struct{ unfinished []byte }

func (q *quietLog) Write(text []byte) (int, error) {
	rest := slices.Concat(q.unfinished, text)
	for {
		end := bytes.IndexByte(rest, '\n') + 1
		if end == 0 {
			q.unfinished = rest
			return len(text), nil
		}
		if !question.Match(rest[:end]) {
			_, _ = os.Stderr.Write(rest[:end]) // a log that fails must not stop the daemon
		}
		rest = rest[end:]
	}
}

// stop ends the daemons whose names start so, and waits for them.
func (d daemons) stop(prefix string) {
	for name, stop := range d {
		if strings.HasPrefix(name, prefix) {
			slog.Info("stopping", "daemon", name)
			stop()
			delete(d, name)
		}
	}
}

// logPrefix is the time, thread and level of a line of Ceph's log. With them, no error would equal the one before.
var logPrefix = regexp.MustCompile(`(?m)^\d{4}-\d\d-\d\dT\S+ [0-9a-f]+ +-?\d+ `)

// runHere is the agent's cephdeploy.Runner. Keys travel in files and in the output, so an error has none.
func runHere(ctx context.Context, argv ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).Output()
	if failure, ended := errors.AsType[*exec.ExitError](err); ended {
		err = fmt.Errorf("%w: %.600s", err, logPrefix.ReplaceAllString(strings.TrimSpace(string(failure.Stderr)), ""))
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", strings.Join(argv, " "), err)
	}
	return string(output), nil
}
