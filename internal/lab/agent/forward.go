package agent

import (
	"context"
	"io"
	"io/fs"
	"net"
	"os"
	"strings"
)

// Listen listens on unix:PATH, replacing the socket of an earlier boot, or on tcp:HOST:PORT.
func Listen(ctx context.Context, address string) (net.Listener, error) {
	network, where, _ := strings.Cut(address, ":")
	if info, err := os.Lstat(where); network == "unix" && err == nil && info.Mode().Type() == fs.ModeSocket {
		_ = os.Remove(where)
	}
	// No keepalives: they would break the connections of a guest that is frozen for long.
	return (&net.ListenConfig{KeepAlive: -1}).Listen(ctx, network, where)
}

// Forward joins each connection to a new one to address, until the listener fails.
func Forward(ctx context.Context, listener net.Listener, address string) error {
	network, where, _ := strings.Cut(address, ":")
	for {
		near, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer near.Close()
			far, err := (&net.Dialer{KeepAlive: -1}).DialContext(ctx, network, where)
			if err != nil {
				return // the caller sees its connection close
			}
			go func() {
				defer far.Close()
				_, _ = io.Copy(far, near)
			}()
			_, _ = io.Copy(near, far)
		}()
	}
}
