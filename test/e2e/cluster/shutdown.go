package cluster

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"time"
)

//go:embed logind.py
var logindScript []byte

const busConfig = `<busconfig>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

// AllowGracefulShutdown gives the node a system bus and a stand-in for systemd-logind, and restarts its kubelet
// with that much time for its pods.
func (h *Host) AllowGracefulShutdown(grace time.Duration) error {
	config, err := os.ReadFile(h.Path("/var/lib/kubelet.yaml"))
	config = fmt.Appendf(config, "shutdownGracePeriod: %s\nshutdownGracePeriodCriticalPods: 10s\n", grace+10*time.Second)
	err = errors.Join(err,
		os.WriteFile(h.Path("/var/lib/kubelet.yaml"), config, 0o600),
		os.WriteFile(h.Path("/var/lib/bus.conf"), []byte(busConfig), 0o600),
		os.WriteFile(h.Path("/var/lib/logind.py"), logindScript, 0o600),
		h.Install("dbus", "sh", "-c", "mkdir -p /run/dbus; exec dbus-daemon --config-file=/var/lib/bus.conf"),
		h.Install("logind", "/usr/bin/python3", "/var/lib/logind.py"),
	)
	if err != nil {
		return err
	}
	return errors.Join(h.awaitFile("/run/logind-ready"), h.Stop("kubelet"), h.Start("kubelet"), h.awaitFile("/run/logind-inhibited"))
}

// Shutdown announces a shutdown, and returns once the kubelet has stopped its pods and allows it. The power stays on.
func (h *Host) Shutdown() error {
	if _, err := h.Run("touch", "/run/logind-shutdown"); err != nil {
		return err
	}
	return h.awaitFile("/run/logind-allowed")
}

func (h *Host) awaitFile(path string) error {
	return retry(func() error { _, err := h.Run("test", "-e", path); return err })
}
