// Package agent is a small process that lives on a lab node and stands in for its pods and its kubelet. Tests do their
// file I/O through it, so they read the same for a namespace and a guest, and a write that hangs does not hang them.
package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/lab/proc"
)

// Request is a call on the wire. Each operation reads the fields that it needs.
type Request struct {
	Op      string
	Path    string
	Handle  int
	Flags   int
	Offset  int64
	Size    int
	Data    []byte
	Argv    []string
	Env     []string
	Log     string
	Process proc.Process
}

// Reply is an answer on the wire.
type Reply struct {
	Errno     syscall.Errno
	Failure   string // an error that has no errno
	Handle    int
	N         int
	Data      []byte
	Stderr    []byte
	Info      FileInfo
	Processes []proc.Process
}

// FileInfo is the useful part of stat(2).
type FileInfo struct {
	Mode os.FileMode
	// Size is in bytes; for a block device, File.Size has it.
	Size     int64
	UID, GID uint32
	// Dev is the device that holds the file, and Rdev the device that it is.
	Dev, Rdev uint64
}

type server struct {
	mu    sync.Mutex
	files map[int]*os.File
	last  int
}

// Serve answers calls until the listener fails.
func Serve(listener net.Listener) error {
	calls := rpc.NewServer()
	if err := calls.RegisterName("Agent", &server{files: map[int]*os.File{}}); err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go calls.ServeConn(conn)
	}
}

// Do is the one RPC. Errors travel in the reply, as net/rpc would flatten them to text.
func (s *server) Do(req *Request, reply *Reply) error {
	if err := s.dispatch(req, reply); err != nil {
		if !errors.As(err, &reply.Errno) {
			reply.Failure = err.Error()
		}
	}
	return nil
}

func (s *server) dispatch(req *Request, reply *Reply) error {
	switch req.Op {
	case "ping":
		return nil
	case "open":
		return s.open(req, reply)
	case "pread", "pwrite", "fsync", "flock", "size", "close":
		return s.onFile(req, reply)
	case "mkdir":
		return os.MkdirAll(req.Path, 0o755)
	case "remove":
		return os.Remove(req.Path)
	case "stat":
		return stat(req.Path, &reply.Info)
	case "run":
		return run(req.Argv, reply)
	case "start":
		return start(req, reply)
	case "alive":
		if !req.Process.Alive() {
			return syscall.ESRCH
		}
		return nil
	case "signal":
		return req.Process.Signal(syscall.Signal(req.Flags))
	case "mappers":
		reply.Processes = mappers()
		return nil
	default:
		return fmt.Errorf("unknown operation %q: palisade-lab is older than its caller", req.Op)
	}
}

func (s *server) open(req *Request, reply *Reply) error {
	file, err := os.OpenFile(req.Path, req.Flags, 0o644)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last++
	s.files[s.last], reply.Handle = file, s.last
	return nil
}

func (s *server) onFile(req *Request, reply *Reply) error {
	s.mu.Lock()
	file := s.files[req.Handle]
	if req.Op == "close" {
		delete(s.files, req.Handle)
	}
	s.mu.Unlock()
	if file == nil {
		return syscall.EBADF
	}
	switch req.Op {
	case "close":
		return file.Close()
	case "fsync":
		return file.Sync()
	case "flock":
		return flock(file, req.Flags)
	case "size":
		size, err := file.Seek(0, unix.SEEK_END)
		reply.N = int(size)
		return err
	default:
		return transfer(file, req, reply)
	}
}

// transfer goes through a page-aligned buffer, which O_DIRECT needs.
func transfer(file *os.File, req *Request, reply *Reply) error {
	if req.Size == 0 {
		return nil
	}
	buffer, err := unix.Mmap(-1, 0, req.Size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(buffer) }()
	if req.Op == "pwrite" {
		copy(buffer, req.Data)
		reply.N, err = file.WriteAt(buffer, req.Offset)
		return err
	}
	n, err := file.ReadAt(buffer, req.Offset)
	reply.Data = bytes.Clone(buffer[:n])
	if !errors.As(err, new(syscall.Errno)) && !errors.Is(err, os.ErrClosed) {
		return nil // the end of the file shows as a short read
	}
	return err
}

func stat(path string, info *FileInfo) error {
	st, err := os.Stat(path)
	if err != nil {
		return err
	}
	*info = FileInfo{Mode: st.Mode(), Size: st.Size()}
	if sys, ok := st.Sys().(*syscall.Stat_t); ok {
		info.UID, info.GID, info.Dev, info.Rdev = sys.Uid, sys.Gid, sys.Dev, sys.Rdev
	}
	return nil
}

func run(argv []string, reply *Reply) error {
	if len(argv) == 0 {
		return errors.New("no command")
	}
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(context.Background(), argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, 30*time.Second
	err := cmd.Run()
	reply.Data, reply.Stderr = stdout.Bytes(), stderr.Bytes()
	if exit := new(exec.ExitError); errors.As(err, &exit) {
		reply.N = exit.ExitCode()
		return nil
	}
	return err
}

func start(req *Request, reply *Reply) error {
	if len(req.Argv) == 0 {
		return errors.New("no command")
	}
	cmd := exec.CommandContext(context.Background(), req.Argv[0], req.Argv[1:]...)
	cmd.Dir, cmd.Env = req.Path, req.Env
	p, err := proc.Start(cmd, req.Log)
	reply.Processes = []proc.Process{p}
	return err
}

func mappers() []proc.Process {
	var found []proc.Process
	for _, p := range proc.InNamespace("/proc/self/ns/net") {
		if args := p.Args(); len(args) > 1 && (args[1] == "mapper" || args[1] == "cephfs-mapper") {
			found = append(found, p)
		}
	}
	return found
}
