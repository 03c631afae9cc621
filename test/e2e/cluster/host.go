package cluster

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Host is a simulated machine. It shares the real one's kernel, and has its own processes, mounts, network and disk.
type Host struct {
	Name    string
	Address string

	cluster  *Cluster
	number   int
	services []service
	machine  *exec.Cmd      // nil while the power is off
	power    io.WriteCloser // the machine ends with this pipe, and so with this process
	pid      int            // of its pid 1, as seen from outside
}

// A service is a program that a host starts at boot.
type service struct {
	name    string
	command []string
}

func (h *Host) dir() string { return filepath.Join(h.cluster.Dir, h.Name) }

// Path returns where a path under the host's /var/lib or /var/log is on the real machine.
func (h *Host) Path(path string) string {
	return filepath.Join(h.dir(), strings.TrimPrefix(path, "/var"))
}

func (h *Host) script(verb string, arguments ...string) *exec.Cmd {
	command := exec.Command(h.cluster.path("host.sh"), append([]string{verb, h.dir()}, arguments...)...)
	command.Env = []string{"PATH=" + h.cluster.searchPath()}
	return command
}

// Run runs a command on the host and returns its output.
func (h *Host) Run(command ...string) (string, error) {
	return output(h.script("enter", command...))
}

// On reports whether the host has power.
func (h *Host) On() bool { return h.machine != nil }

// Boot turns the power on and starts the host's services. It does not wait for them.
func (h *Host) Boot() error {
	machine := h.script("boot")
	machine.Stderr = &strings.Builder{}
	machine.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	power, err := machine.StdinPipe()
	if err != nil {
		return err
	}
	console, err := machine.StdoutPipe()
	if err != nil {
		return err
	}
	if err := machine.Start(); err != nil {
		return err
	}
	if _, err := fmt.Fscanln(bufio.NewReader(console), &h.pid); err != nil {
		return fmt.Errorf("boot %s: %w: %s", h.Name, machine.Wait(), machine.Stderr)
	}
	h.machine, h.power = machine, power
	if err := os.WriteFile(filepath.Join(h.dir(), "pid"), []byte(strconv.Itoa(h.pid)), 0o600); err != nil {
		return err
	}
	if err := h.plugIn(); err != nil {
		return err
	}
	for _, s := range h.services {
		if err := h.Start(s.name); err != nil {
			return err
		}
	}
	return nil
}

func (h *Host) plugIn() error {
	err := ip("link", "add", h.Name, "up", "master", bridge, "type", "veth",
		"peer", "name", "eth0", "address", fmt.Sprintf("02:00:00:00:00:%02x", h.number), "netns", strconv.Itoa(h.pid))
	if err != nil {
		return err
	}
	script := fmt.Sprintf("ip addr add %s/24 dev eth0; ip link set eth0 up; ip route add %s dev eth0", h.Address, serviceNetwork)
	for number := 1; number <= maxNodes; number++ {
		if number != h.number {
			script += fmt.Sprintf("; ip route add %s via %s", podNetwork(number), address(number))
		}
	}
	_, err = h.Run("sh", "-ec", script)
	return err
}

// Install adds a service to the host, and starts it if the host is on. Its output goes to /var/log/NAME.log.
func (h *Host) Install(name string, command ...string) error {
	h.services = append(h.services, service{name, command})
	if !h.On() {
		return nil
	}
	return h.Start(name)
}

// Start starts an installed service. Like an init system, it starts it again whenever it exits, until Stop.
func (h *Host) Start(name string) error {
	const supervise = `echo $$ >/run/$0.pid; while :; do "$@"; sleep 1; done`
	for _, s := range h.services {
		if s.name == name {
			launch := []string{"sh", "-c", `log=$1; shift; setsid -f "$@" </dev/null >>"$log" 2>&1`, "sh",
				"/var/log/" + name + ".log", "sh", "-c", supervise, name}
			_, err := h.Run(append(launch, s.command...)...)
			return err
		}
	}
	return fmt.Errorf("%s has no service %s", h.Name, name)
}

// Stop kills a service.
func (h *Host) Stop(name string) error {
	_, err := h.Run("bash", "-c", `kill -KILL -- "-$(</run/$0.pid)"`, name)
	return err
}

// Cut drops the host's traffic in both directions, with no error to either side.
func (h *Host) Cut() error { return ip("link", "set", h.Name, "nomaster") }

// Heal undoes Cut.
func (h *Host) Heal() error { return ip("link", "set", h.Name, "master", bridge) }

// Freeze stops all the host's processes for a time. Its kernel goes on answering.
func (h *Host) Freeze(duration time.Duration) error {
	groups, err := os.ReadFile(filepath.Join(h.dir(), "cgroups"))
	if err != nil {
		return err
	}
	state := regexp.MustCompile(`/sys/fs/cgroup/freezer/.*`).FindString(string(groups)) + "/freezer.state"
	if err := os.WriteFile(state, []byte("FROZEN"), 0); err != nil {
		return err
	}
	time.Sleep(duration)
	return os.WriteFile(state, []byte("THAWED"), 0)
}

// Kill turns the power off. Nobody is told: no connection is closed, and nothing is flushed to Ceph.
func (h *Host) Kill() error {
	if !h.On() {
		return nil
	}
	devices, findErr := h.findDevices()
	err := errors.Join(findErr, ip("link", "delete", h.Name), syscall.Kill(h.pid, syscall.SIGKILL))
	devices.abortFUSE()
	_ = h.machine.Wait() // It was killed.
	h.machine, h.power = nil, nil
	_, clearErr := output(h.script("clear"))
	return errors.Join(err, devices.detachLoops(), clearErr)
}

// Processes returns the command lines of the host's processes.
func (h *Host) Processes() ([]string, error) {
	out, err := h.Run("sh", "-c", `for p in /proc/[0-9]*; do tr '\0' ' ' <$p/cmdline; echo; done 2>/dev/null`)
	return strings.Split(out, "\n"), err
}

func ip(arguments ...string) error {
	_, err := output(exec.Command("ip", arguments...))
	return err
}

// output runs a command and returns its standard output. An error carries both outputs.
func output(command *exec.Cmd) (string, error) {
	var stdout, stderr strings.Builder
	command.Stdout, command.Stderr = &stdout, &stderr
	if err := command.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s%s", strings.Join(command.Args, " "), err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), nil
}
