// Package proc starts, finds and signals the lab's processes. A process belongs to the lab because it lives in one of
// the lab's network namespaces, never because of its name.
package proc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Process names one process for all time: pids are reused, but not with the same start time.
type Process struct {
	PID     int
	Started uint64
}

// Start runs cmd in a session of its own, so that it outlives the caller, and appends its output to the file log.
func Start(cmd *exec.Cmd, log string) (Process, error) {
	out, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return Process{}, err
	}
	defer out.Close()
	cmd.Stdout, cmd.Stderr = out, out
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return Process{}, err
	}
	p, _ := Find(cmd.Process.Pid) // not reaped yet, so it is there
	go func() { _ = cmd.Wait() }()
	return p, nil
}

// Find returns the process that has this pid now.
func Find(pid int) (Process, bool) {
	_, started, ok := readStat(fmt.Sprintf("/proc/%d/stat", pid))
	return Process{PID: pid, Started: started}, ok
}

// Load reads what Save wrote. A missing file gives a process that is not alive.
func Load(path string) Process {
	var p Process
	if text, err := os.ReadFile(path); err == nil {
		_, _ = fmt.Sscan(string(text), &p.PID, &p.Started)
	}
	return p
}

// Save writes a pid file.
func (p Process) Save(path string) error {
	return os.WriteFile(path, fmt.Appendf(nil, "%d %d\n", p.PID, p.Started), 0o644)
}

// InNamespace lists the processes, but for the caller, in the network namespace at path.
func InNamespace(path string) []Process {
	want, err := os.Stat(path)
	if err != nil {
		return nil
	}
	entries, _ := os.ReadDir("/proc")
	var found []Process
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		p, ok := Find(pid)
		if ns, err := os.Stat(fmt.Sprintf("/proc/%d/ns/net", pid)); ok && err == nil && os.SameFile(ns, want) {
			found = append(found, p)
		}
	}
	return found
}

// Args returns the command line.
func (p Process) Args() []string {
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.PID))
	return strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00")
}

// Executable returns the path of the program, or "" once the process has gone.
func (p Process) Executable() string {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", p.PID))
	return strings.TrimSuffix(path, " (deleted)")
}

// Alive reports whether any thread has yet to exit. The main thread can be a zombie while another still holds files.
func (p Process) Alive() bool { return p.anyThreadOutside("ZX") }

func (p Process) anyThreadOutside(states string) bool {
	if now, ok := Find(p.PID); !ok || now != p {
		return false
	}
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", p.PID))
	return slices.ContainsFunc(threads, func(path string) bool {
		state, _, ok := readStat(path)
		return ok && !strings.Contains(states, state)
	})
}

// Signal sends sig. A process that has gone is no error.
func (p Process) Signal(sig syscall.Signal) error {
	if now, ok := Find(p.PID); !ok || now != p {
		return nil
	}
	if err := syscall.Kill(p.PID, sig); err != nil && !errors.Is(err, syscall.ESRCH) {
		return fmt.Errorf("signal process %d: %w", p.PID, err)
	}
	return nil
}

// SignalAll sends sig to each process.
func SignalAll(sig syscall.Signal, all ...Process) error {
	var err error
	for _, p := range all {
		err = errors.Join(err, p.Signal(sig))
	}
	return err
}

// Kill sends SIGKILL to all before it waits for any, as one may be stuck on a file that another serves.
func Kill(ctx context.Context, all ...Process) error {
	if err := SignalAll(syscall.SIGKILL, all...); err != nil {
		return err
	}
	return await(ctx, all, "exit", func(p Process) bool { return !p.Alive() })
}

// AwaitReaped gives init a moment to clear dead processes from the table. In a container it may never do so.
func AwaitReaped(ctx context.Context, all ...Process) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_ = await(ctx, all, "vanish", func(p Process) bool {
		now, ok := Find(p.PID)
		return !ok || now != p
	})
}

// Freeze sends SIGSTOP and waits until no thread runs.
func Freeze(ctx context.Context, all ...Process) error {
	if err := SignalAll(syscall.SIGSTOP, all...); err != nil {
		return err
	}
	return await(ctx, all, "stop", func(p Process) bool { return !p.anyThreadOutside("TDZX") })
}

func await(ctx context.Context, all []Process, verb string, done func(Process) bool) error {
	for _, p := range all {
		for !done(p) {
			select {
			case <-ctx.Done():
				return fmt.Errorf("process %d did not %s: %w", p.PID, verb, context.Cause(ctx))
			case <-time.After(5 * time.Millisecond):
			}
		}
	}
	return nil
}

func readStat(path string) (state string, started uint64, ok bool) {
	line, err := os.ReadFile(path)
	if err != nil {
		return "", 0, false
	}
	// The command name before these fields may itself hold spaces and brackets.
	fields := strings.Fields(string(line[bytes.LastIndexByte(line, ')')+1:]))
	const startTime = 19
	if len(fields) <= startTime {
		return "", 0, false
	}
	started, err = strconv.ParseUint(fields[startTime], 10, 64)
	return fields[0], started, err == nil
}
