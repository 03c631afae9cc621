package driver

import (
	"context"
	"net"
	"net/url"
	"path/filepath"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/palisade-csi/palisade/internal/kube/kubelet"
)

// callingKubelet describes the kubelet that is calling the registration socket. Searching the processes by name would
// not find it, because k3s and MicroK8s run it inside another program.
func callingKubelet(ctx context.Context, socket string) kubelet.Process {
	// The kubelet's gRPC client sends the path that it dialled as the authority. Only this shows that
	// the plugin has the right folder under the wrong name, as through MicroK8s's /var/lib/kubelet symlink.
	for _, authority := range metadata.ValueFromIncomingContext(ctx, ":authority") {
		if dialled, err := url.PathUnescape(authority); err == nil && filepath.IsAbs(dialled) {
			socket = dialled
		}
	}
	process := kubelet.Process{Dir: filepath.Dir(filepath.Dir(socket))}
	if caller, ok := peer.FromContext(ctx); ok {
		address, _ := caller.Addr.(callerAddress)
		process.PID = address.pid
	}
	return process
}

// callerListener gives each connection to a Unix socket a remote address that has the caller's process id.
type callerListener struct{ net.Listener }

type callerConn struct {
	net.Conn
	address callerAddress
}

type callerAddress struct {
	net.Addr
	pid int
}

func (c callerConn) RemoteAddr() net.Addr { return c.address }

func (l callerListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return callerConn{conn, callerAddress{conn.RemoteAddr(), peerPID(conn.(*net.UnixConn))}}, nil
}

// peerPID returns 0 for a process that cannot be seen from here.
func peerPID(conn *net.UnixConn) (pid int) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0
	}
	_ = raw.Control(func(fd uintptr) {
		if credentials, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid = int(credentials.Pid)
		}
	})
	return pid
}
