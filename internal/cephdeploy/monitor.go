package cephdeploy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
)

const msgr2Port, msgr1Port = 3300, 6789

// Monitor is one monitor. It listens on Ceph's usual ports, so each needs an address of its own.
type Monitor struct {
	// ID is its name without "mon.", such as a.
	ID      string
	Address netip.Addr
}

// MonitorAddresses returns the monitors as a CSI cluster file lists them.
func (c Cluster) MonitorAddresses() []string {
	port := uint16(msgr1Port)
	if c.Msgr2Only {
		port = msgr2Port
	}
	var addresses []string
	for _, monitor := range c.Monitors {
		addresses = append(addresses, netip.AddrPortFrom(monitor.Address, port).String())
	}
	return addresses
}

func (c Cluster) addressVector(monitor Monitor) string {
	v2, v1 := netip.AddrPortFrom(monitor.Address, msgr2Port), netip.AddrPortFrom(monitor.Address, msgr1Port)
	if c.Msgr2Only {
		return fmt.Sprintf("[v2:%s]", v2)
	}
	return fmt.Sprintf("[v2:%s,v1:%s]", v2, v1)
}

// CreateMonitor makes the store of one of the cluster's first monitors.
func (h Host) CreateMonitor(ctx context.Context, id string) error {
	monmap := h.path("monmap-" + id)
	if err := h.createMonmap(ctx, monmap); err != nil {
		return err
	}
	return h.formatMonitor(ctx, id, monmap)
}

// JoinMonitor makes the store of a monitor for a running cluster. When it starts, it adds itself to the others.
func (h Host) JoinMonitor(ctx context.Context, id string) error {
	monmap := h.path("monmap-" + id)
	if err := h.Ceph(ctx, "mon", "getmap", "-o", monmap); err != nil {
		return err
	}
	return h.formatMonitor(ctx, id, monmap)
}

func (h Host) formatMonitor(ctx context.Context, id, monmap string) error {
	_, err := h.Run(ctx, h.command("ceph-mon", "--id="+id, "--mkfs", "--monmap", monmap, "--keyring", h.Keyring)...)
	return err
}

// ErrNotAlone is MoveMonitor's refusal.
var ErrNotAlone = errors.New("the monitor is not its cluster's only one")

var monmapEntry = regexp.MustCompile(`(?m)^\d+: \S+ mon\.(\S+)`)

// MoveMonitor gives a cluster's only monitor, which is stopped, another id or address.
// One of several would part from the others, and so make a second cluster.
func (h Host) MoveMonitor(ctx context.Context, oldID string, to Monitor) error {
	monmap := h.path("monmap-" + to.ID)
	if _, err := h.Run(ctx, h.command("ceph-mon", "--id="+to.ID, "--extract-monmap", monmap)...); err != nil {
		return err
	}
	text, err := h.Run(ctx, "monmaptool", "--print", monmap)
	if err != nil {
		return err
	}
	entries := monmapEntry.FindAllStringSubmatch(text, -1)
	if len(entries) != 1 || entries[0][1] != oldID && entries[0][1] != to.ID {
		return ErrNotAlone
	}
	for _, argv := range [][]string{
		{"monmaptool", "--rm", entries[0][1], monmap},
		{"monmaptool", "--addv", to.ID, h.addressVector(to), monmap},
		h.command("ceph-mon", "--id="+to.ID, "--inject-monmap", monmap),
	} {
		if _, err := h.Run(ctx, argv...); err != nil {
			return err
		}
	}
	return nil
}

func (h Host) createMonmap(ctx context.Context, path string) error {
	argv := []string{"monmaptool", "--create", "--clobber", "--fsid", h.FSID}
	for _, monitor := range h.Monitors {
		argv = append(argv, "--addv", monitor.ID, h.addressVector(monitor))
	}
	if h.AllowAES {
		keyType, err := DefaultKeyType(ctx, h.Run)
		if err != nil {
			return err
		}
		if keyType != AES { // an older monmaptool refuses the flag
			argv = append(argv, "--auth-allowed-ciphers=aes,aes256k")
		}
	}
	_, err := h.Run(ctx, append(argv, path)...)
	return err
}

// MonitorCommand returns the command line that runs a monitor in the foreground.
func (c Cluster) MonitorCommand(id string) []string {
	return c.command("ceph-mon", "--id="+id, "--foreground")
}

// Ping fails unless the monitors have a quorum that answers within a second.
func (h Host) Ping(ctx context.Context) error {
	_, err := h.asAdmin(ctx, "rados", "lspools", "--client-mount-timeout=1")
	return err
}

// Quorum is the monitors that agree with each other, by their IDs.
type Quorum struct {
	Leader  string   `json:"quorum_leader_name"`
	Members []string `json:"quorum_names"`
}

// Quorum waits for a quorum and returns it.
func (h Host) Quorum(ctx context.Context) (Quorum, error) {
	return query[Quorum](ctx, h, "quorum_status")
}
