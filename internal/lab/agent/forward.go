package agent

import (
	"context"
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
