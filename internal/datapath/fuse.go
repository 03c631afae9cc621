package datapath

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Command is the subcommand of this program that runs Serve.
	Command = "mapper"
	// processName is what a mapper calls itself. Later plugins find it by that, so it must hold across upgrades.
	processName = "palisade-mapper"

	startTimeout = time.Minute
	closeTimeout = 15 * time.Second
)

// FUSE runs one process for each mapping, which outlives the node plugin.
type FUSE struct {
	// Dir holds a folder for each mapping.
	Dir string
	// HostCgroups, where set, is the host's /sys/fs/cgroup, through which mappers leave the plugin's cgroup.
	HostCgroups string
}

func (f FUSE) dir(name string) fuseDir { return fuseDir(filepath.Join(f.Dir, name)) }

// Probe returns why the fuse path cannot be used from here, or nil.
func (FUSE) Probe() error {
	for _, path := range []string{"/dev/fuse", "/dev/loop-control"} {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return fmt.Errorf("the fuse data path needs FUSE and loop devices: %w", err)
		}
		_ = file.Close()
	}
	return nil
}

// Map starts a mapper, which opens the image only once its address is registered.
func (f FUSE) Map(name string, request Request, register func(entity.Address) error) (blockdev.Device, error) {
	dir := f.dir(name)
	process, err := start(dir)
	if err != nil {
		return "", fmt.Errorf("start a mapper: %w", err)
	}
	defer process.hangUp()
	if f.HostCgroups != "" {
		if err := leavePod(f.HostCgroups, process.pid); err != nil {
			return "", err
		}
	}
	address, err := exchange(process, request)
	if err != nil {
		return "", err
	}
	failpoint.Reach("stage.client")
	if err := register(address); err != nil {
		return "", err
	}
	if _, err := exchange(process, true); err != nil {
		return "", err
	}
	failpoint.Reach("stage.served")
	return blockdev.AttachLoop(dir.image(), request.ReadOnly)
}

// newMapper is a mapper process that is still being set up.
type newMapper struct {
	dir             fuseDir
	pid             int
	orders, reports *os.File
	decoder         *json.Decoder
}

func start(dir fuseDir) (*newMapper, error) {
	if err := os.MkdirAll(dir.mountPoint(), 0o700); err != nil {
		return nil, err
	}
	log, logErr := os.Create(dir.file(logFile))
	stdin, orders, inErr := os.Pipe()
	reports, stdout, outErr := os.Pipe()
	defer closeAll(log, stdin, stdout)
	process := &newMapper{dir: dir, orders: orders, reports: reports, decoder: json.NewDecoder(reports)}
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
		process.hangUp()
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
			warnUnshielded()
		}
		done <- cmd.Start()
	}()
	return <-done
}

var warnUnshielded = sync.OnceFunc(func() {
	slog.Warn("the node plugin lacks CAP_SYS_RESOURCE, so its mappers can stall or be killed when the node is short of memory")
})

func (m *newMapper) hangUp() { closeAll(m.orders, m.reports) }

func closeAll(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

func exchange[T Request | bool](m *newMapper, order T) (entity.Address, error) {
	var reply report
	err := errors.Join(m.reports.SetReadDeadline(time.Now().Add(startTimeout)), json.NewEncoder(m.orders).Encode(order))
	if err == nil {
		err = m.decoder.Decode(&reply)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "", volume.ErrUnavailable.Errorf("the mapper had no answer from Ceph, or from the holder of the image's lock, in %s", startTimeout)
	case err != nil:
		return "", fmt.Errorf("the mapper died (%w): %s", err, m.dir.log())
	case reply.Error != "":
		return "", reply.Kind.Errorf("%s", reply.Error)
	}
	return reply.Address, nil
}

func (d fuseDir) log() string {
	text, _ := os.ReadFile(d.file(logFile))
	return fmt.Sprintf("%.8000s", text)
}

// Check reports a mapper that has died or been fenced.
func (f FUSE) Check(name string, device blockdev.Device) error {
	dir := f.dir(name)
	switch alive, _, err := dir.owner(); {
	case dir.marked(fencedMark):
		return ErrFenced
	case err == nil && !alive:
		return errors.New("its mapper process has died")
	case !device.Backs(name):
		return fmt.Errorf("%s %w", device.Path(), ErrDetached)
	}
	return nil
}

// CutOff kills the mapper of a mapping that was fenced. Its loop device stays, and fails every request.
func (f FUSE) CutOff(name string) error {
	dir := f.dir(name)
	_ = dir.mark(fencedMark) // it only sharpens what Check says
	return dir.kill()
}

// Refresh has the loop device take on the image's size.
func (f FUSE) Refresh(name string) error { return blockdev.GrowLoop(f.dir(name).image()) }

// Unmap detaches the loop device and unmounts the file, which makes the mapper flush, close and exit.
func (f FUSE) Unmap(name string, force bool) (bool, error) {
	dir := f.dir(name)
	if force {
		// First, so that whatever waits for the device gets its error.
		if err := dir.kill(); err != nil {
			return false, err
		}
		if err := blockdev.DetachLoop(name, 0); err != nil && !errors.Is(err, blockdev.ErrInUse) {
			return false, err
		}
	} else if err := blockdev.DetachLoop(name, blockdev.ClosePatience); err != nil {
		return false, err
	}
	if err := dir.removeMount(); err != nil {
		return false, err
	}
	if !dir.awaitExit(closeTimeout) {
		if err := dir.kill(); err != nil {
			return false, err
		}
	}
	if log := dir.log(); log != "" {
		slog.Warn("a mapper reported trouble", "mapping", name, "log", log)
	}
	return dir.marked(cleanMark), os.RemoveAll(string(dir))
}

// removeMount also removes the mount point. That ends the mount's copies in
// other namespaces, and keeps a mapper that is still starting from mounting.
func (d fuseDir) removeMount() (err error) {
	for range 3 {
		if err = filesystem.Unmount(d.mountPoint(), true); err != nil {
			return err
		}
		if err = syscall.Rmdir(d.mountPoint()); err == nil || errors.Is(err, syscall.ENOENT) {
			return nil
		}
	}
	return fmt.Errorf("remove %s: %w", d.mountPoint(), err)
}

func (d fuseDir) awaitExit(timeout time.Duration) bool {
	for deadline := time.Now().Add(timeout); ; time.Sleep(2 * time.Millisecond) {
		if alive, _, err := d.owner(); err == nil && !alive {
			return true
		}
		if time.Now().After(deadline) {
			return false
		}
	}
}

func (d fuseDir) kill() error {
	alive, pid, err := d.owner()
	switch {
	case err != nil || !alive:
		return err
	case pid <= 0:
		return volume.ErrRefused.Errorf("mapper %s is in another PID namespace and cannot be stopped: the node plugin needs hostPID", d.name())
	}
	if err := syscall.Kill(pid, syscall.SIGKILL); err != nil && !errors.Is(err, syscall.ESRCH) {
		return fmt.Errorf("kill mapper %d: %w", pid, err)
	}
	if !d.awaitExit(closeTimeout) {
		return volume.ErrUnavailable.Errorf("mapper %d was killed and has not ended", pid)
	}
	return nil
}
