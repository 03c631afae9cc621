package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/rpc"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/palisade-csi/palisade/internal/lab/proc"
)

// ErrGone means that the agent cannot be reached, as when its node was killed.
var ErrGone = errors.New("the node is down")

// Client calls one node's agent, across the node's reboots. Calls may run at once.
// A call whose context ends returns at once, but carries on at the node, as a hung system call would.
// An error from the node's kernel wraps its syscall.Errno.
type Client struct {
	socket string

	mu   sync.Mutex
	conn *rpc.Client
}

// NewClient connects on first use.
func NewClient(socket string) *Client { return &Client{socket: socket} }

// Disconnect drops the connection. Files opened through it can no longer be used.
func (c *Client) Disconnect() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conn != nil {
		_ = c.conn.Close()
		c.conn = nil
	}
}

// connect returns the present connection, or a new one if that is the stale one.
func (c *Client) connect(ctx context.Context, stale *rpc.Client) (*rpc.Client, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conn != nil && c.conn != stale {
		return c.conn, nil
	}
	if c.conn != nil {
		_ = c.conn.Close()
		c.conn = nil
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	if err != nil {
		return nil, fmt.Errorf("%w (%s)", ErrGone, err.Error()) // its errno is not the node's
	}
	c.conn = rpc.NewClient(conn)
	return c.conn, nil
}

func (c *Client) call(ctx context.Context, req *Request) (*Reply, error) {
	_, reply, err := c.callOnConn(ctx, req)
	return reply, err
}

func (c *Client) callOnConn(ctx context.Context, req *Request) (*rpc.Client, *Reply, error) {
	var conn *rpc.Client
	for retried := false; ; retried = true {
		var err error
		if conn, err = c.connect(ctx, conn); err != nil {
			return nil, &Reply{}, err
		}
		// ErrShutdown means that the request was never sent, so sending it again is safe.
		reply, err := roundTrip(ctx, conn, req)
		if retried || !errors.Is(err, rpc.ErrShutdown) {
			return conn, reply, err
		}
	}
}

func roundTrip(ctx context.Context, conn *rpc.Client, req *Request) (*Reply, error) {
	reply, done := &Reply{}, make(chan error, 1)
	go func(reply *Reply) { done <- conn.Call("Agent.Do", req, reply) }(reply) // even sending blocks while a guest is frozen
	var err error
	select {
	case <-ctx.Done():
		reply, err = &Reply{}, ctx.Err()
	case broken := <-done:
		switch {
		case errors.Is(broken, rpc.ErrShutdown):
			err = fmt.Errorf("%w: %w", ErrGone, broken)
		case broken != nil:
			err = fmt.Errorf("%w (%s)", ErrGone, broken.Error())
		case reply.Errno != 0:
			err = reply.Errno
		case reply.Failure != "":
			err = errors.New(reply.Failure)
		default:
			return reply, nil
		}
	}
	if req.Path == "" {
		return reply, fmt.Errorf("%s: %w", req.Op, err)
	}
	return reply, &fs.PathError{Op: req.Op, Path: req.Path, Err: err}
}

// Ping returns once the agent answers.
func (c *Client) Ping(ctx context.Context) error {
	_, err := c.call(ctx, &Request{Op: "ping"})
	return err
}

// Mkdir makes a folder and its parents.
func (c *Client) Mkdir(ctx context.Context, path string) error {
	_, err := c.call(ctx, &Request{Op: "mkdir", Path: path})
	return err
}

// Remove removes a file or an empty folder.
func (c *Client) Remove(ctx context.Context, path string) error {
	_, err := c.call(ctx, &Request{Op: "remove", Path: path})
	return err
}

// Stat follows symbolic links.
func (c *Client) Stat(ctx context.Context, path string) (FileInfo, error) {
	reply, err := c.call(ctx, &Request{Op: "stat", Path: path})
	return reply.Info, err
}

// ExitError is a command's failure.
type ExitError struct {
	Argv   []string
	Code   int
	Stderr string
}

func (e *ExitError) Error() string {
	return fmt.Sprintf("%s: exit status %d: %s", strings.Join(e.Argv, " "), e.Code, strings.TrimSpace(e.Stderr))
}

// Run runs a command on the node and returns its standard output. A failure is an *ExitError.
func (c *Client) Run(ctx context.Context, argv ...string) (string, error) {
	reply, err := c.call(ctx, &Request{Op: "run", Argv: argv})
	if err == nil && reply.N != 0 {
		err = &ExitError{Argv: argv, Code: reply.N, Stderr: string(reply.Stderr)}
	}
	return string(reply.Data), err
}

// Start runs a daemon on the node, in the folder dir, with its output appended to the file log.
func (c *Client) Start(ctx context.Context, dir, log string, env, argv []string) (proc.Process, error) {
	reply, err := c.call(ctx, &Request{Op: "start", Path: dir, Log: log, Env: env, Argv: argv})
	if err != nil {
		return proc.Process{}, err
	}
	return reply.Processes[0], nil
}

// Alive reports whether a process on the node has yet to exit.
func (c *Client) Alive(ctx context.Context, p proc.Process) (bool, error) {
	_, err := c.call(ctx, &Request{Op: "alive", Process: p})
	if errors.Is(err, syscall.ESRCH) {
		return false, nil
	}
	return err == nil, err
}

// Signal signals a process on the node.
func (c *Client) Signal(ctx context.Context, p proc.Process, sig syscall.Signal) error {
	_, err := c.call(ctx, &Request{Op: "signal", Process: p, Flags: int(sig)})
	return err
}

// Kill sends SIGKILL to a process on the node, such as one of Mappers, and waits for it to exit.
func (c *Client) Kill(ctx context.Context, p proc.Process) error {
	if err := c.Signal(ctx, p, syscall.SIGKILL); err != nil {
		return err
	}
	for {
		if alive, err := c.Alive(ctx, p); !alive {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// Mappers lists the node's mappers: one process for each image on fuse, and one for each ceph-fuse.
func (c *Client) Mappers(ctx context.Context) ([]proc.Process, error) {
	reply, err := c.call(ctx, &Request{Op: "mappers"})
	return reply.Processes, err
}

// WriteFile creates or replaces a file, and fsyncs it.
func (c *Client) WriteFile(ctx context.Context, path string, data []byte) error {
	file, err := c.Open(ctx, path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	if _, err = file.WriteAt(ctx, data, 0); err == nil {
		err = file.Sync(ctx)
	}
	return errors.Join(err, file.Close(ctx))
}

// ReadFile reads a whole file.
func (c *Client) ReadFile(ctx context.Context, path string) ([]byte, error) {
	file, err := c.Open(ctx, path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	var data []byte
	for chunk := make([]byte, 1<<20); err == nil; {
		var n int
		n, err = file.ReadAt(ctx, chunk, int64(len(data)))
		data = append(data, chunk[:n]...)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return data, errors.Join(err, file.Close(ctx))
}

// File is a file that the agent holds open. It dies with its node.
type File struct {
	conn   *rpc.Client
	path   string
	handle int
}

// Open takes the flags of open(2). With O_DIRECT the agent aligns the memory; offsets and lengths are the caller's job.
func (c *Client) Open(ctx context.Context, path string, flags int) (*File, error) {
	conn, reply, err := c.callOnConn(ctx, &Request{Op: "open", Path: path, Flags: flags})
	if err != nil {
		return nil, err
	}
	return &File{conn: conn, path: path, handle: reply.Handle}, nil
}

func (f *File) call(ctx context.Context, req *Request) (*Reply, error) {
	req.Path, req.Handle = f.path, f.handle
	return roundTrip(ctx, f.conn, req)
}

// ReadAt is pread(2). A short read returns io.EOF.
func (f *File) ReadAt(ctx context.Context, p []byte, offset int64) (int, error) {
	reply, err := f.call(ctx, &Request{Op: "pread", Offset: offset, Size: len(p)})
	n := copy(p, reply.Data)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAt is pwrite(2).
func (f *File) WriteAt(ctx context.Context, p []byte, offset int64) (int, error) {
	reply, err := f.call(ctx, &Request{Op: "pwrite", Offset: offset, Size: len(p), Data: bytes.Clone(p)})
	return reply.N, err
}

// Sync is fsync(2).
func (f *File) Sync(ctx context.Context) error {
	_, err := f.call(ctx, &Request{Op: "fsync"})
	return err
}

// Size returns the size of a file or block device in bytes.
func (f *File) Size(ctx context.Context) (int64, error) {
	reply, err := f.call(ctx, &Request{Op: "size"})
	return int64(reply.N), err
}

// Close is close(2).
func (f *File) Close(ctx context.Context) error {
	_, err := f.call(ctx, &Request{Op: "close"})
	return err
}
