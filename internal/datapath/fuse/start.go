package fuse

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/volume"
)

// startingMapper is a mapper process that is still being set up.
type startingMapper struct {
	dir             mappingDir
	pid             int
	orders, reports *os.File
	decoder         *json.Decoder
}

func start(dir mappingDir) (*startingMapper, error) {
	if err := os.MkdirAll(dir.mountPoint(), 0o700); err != nil {
		return nil, err
	}
	log, logErr := os.Create(dir.file(logFile))
	stdin, orders, inErr := os.Pipe()
	reports, stdout, outErr := os.Pipe()
	defer closeAll(log, stdin, stdout)
	process := &startingMapper{dir: dir, orders: orders, reports: reports, decoder: json.NewDecoder(reports)}
	// /proc/self/exe is this very build, even if an upgrade has replaced the file.
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{os.Args[0], Command, string(dir)}, Dir: "/",
		Stdin: stdin, Stdout: stdout, Stderr: log, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	err := errors.Join(logErr, inErr, outErr)
	if err == nil {
		err = startAsIOFlusher(cmd)
	}
	if err != nil {
		process.closePipes()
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

func (m *startingMapper) closePipes() { closeAll(m.orders, m.reports) }

func closeAll(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

func exchange[T datapath.Request | bool](m *startingMapper, order T) (entity.Address, error) {
	var reply report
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
		return "", fmt.Errorf("the mapper died (%w): %s", err, m.dir.log())
	case reply.Error != "":
		return "", reply.Kind.Errorf("%s", reply.Error)
	}
	return reply.Address, nil
}

// The plugin and a new mapper talk in JSON over the mapper's standard input and output:
// a Request; a report with the address; true, once that is registered; a report that it serves.
type report struct {
	Address entity.Address `json:"address,omitempty"`
	Kind    volume.Kind    `json:"kind,omitempty"`
	Error   string         `json:"error,omitempty"`
}
