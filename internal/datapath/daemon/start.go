package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Starting is a mapper process that is still being set up.
type Starting struct {
	dir             Dir
	pid             int
	orders, reports *os.File
	decoder         *json.Decoder
}

const (
	// ProcessName is what a mapper calls itself. Later plugins find it by that, so it must hold across upgrades.
	ProcessName = "palisade-mapper"

	startTimeout = time.Minute
)

// Start runs a subcommand of this program as the mapper of dir. The caller must close it.
// HostCgroups, where set, is the host's /sys/fs/cgroup, through which the mapper leaves the plugin's cgroup.
func Start(command string, dir Dir, hostCgroups string) (*Starting, error) {
	process, err := start(command, dir)
	if err != nil {
		return nil, fmt.Errorf("start a mapper: %w", err)
	}
	if hostCgroups != "" {
		if err := leavePod(hostCgroups, process.pid); err != nil {
			process.Close()
			return nil, err
		}
	}
	return process, nil
}

// Become is the first step of a mapper process.
func Become() {
	// Only an unmount ends it: a signal meant for the plugin must not take the volume from its pod.
	signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGPIPE)
	_ = os.WriteFile("/proc/self/comm", []byte(ProcessName), 0)
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0) // needs CAP_SYS_RESOURCE
}

func start(command string, dir Dir) (*Starting, error) {
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return nil, err
	}
	log, logErr := os.Create(dir.File(logFile))
	stdin, orders, inErr := os.Pipe()
	reports, stdout, outErr := os.Pipe()
	defer closeAll(log, stdin, stdout)
	process := &Starting{dir: dir, orders: orders, reports: reports, decoder: json.NewDecoder(reports)}
	// /proc/self/exe is this very build, even if an upgrade has replaced the file.
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{os.Args[0], command, string(dir)}, Dir: "/",
		Stdin: stdin, Stdout: stdout, Stderr: log, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	err := errors.Join(logErr, inErr, outErr)
	if err == nil {
		err = startAsIOFlusher(cmd)
	}
	if err != nil {
		process.Close()
		return nil, err
	}
	process.pid = cmd.Process.Pid
	go func() { _ = cmd.Wait() }() // how it ended is in its folder
	return process, nil
}

// startAsIOFlusher tells the kernel that the process serves a block device. Otherwise, when memory is short, the
// mapper could be made to wait for the writeback of its own device. The mark is a thread's, and passes to those that
// it starts, so it is set before the process has any.
func startAsIOFlusher(cmd *exec.Cmd) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with this goroutine.
		if err := unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0); err != nil {
			warnNotIOFlusher()
		}
		done <- cmd.Start()
	}()
	return <-done
}

var warnNotIOFlusher = sync.OnceFunc(func() {
	slog.Warn("the node plugin lacks CAP_SYS_RESOURCE, " +
		"so its mappers can stall or be killed when the node is short of memory")
})

// Close ends the talk with the mapper, which goes on.
func (m *Starting) Close() { closeAll(m.orders, m.reports) }

func closeAll(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// Exchange sends the mapper an order, and returns the address in its report.
func Exchange[T any](m *Starting, order T) (entity.Address, error) {
	var reply Report
	deadlineErr := m.reports.SetReadDeadline(time.Now().Add(startTimeout))
	err := errors.Join(deadlineErr, json.NewEncoder(m.orders).Encode(order))
	if err == nil {
		err = m.decoder.Decode(&reply)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "", volume.ErrUnavailable.Errorf(
			"the mapper had no answer from Ceph, or from the holder of the image's lock, in %s", startTimeout)
	case err != nil:
		return "", fmt.Errorf("the mapper died (%w): %s", err, m.dir.Log())
	case reply.Error != "":
		return "", reply.Kind.Errorf("%s", reply.Error)
	}
	return reply.Address, nil
}

// Report answers an order. The plugin and a new mapper talk in JSON over the mapper's standard input and output.
type Report struct {
	Address entity.Address `json:"address,omitempty"`
	Kind    volume.Kind    `json:"kind,omitempty"`
	Error   string         `json:"error,omitempty"`
}
