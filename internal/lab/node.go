package lab

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/lab/agent"
)

// Node is one of the lab's nodes. Its agent runs commands and does file I/O there, and stays reachable during a cut.
// While a node is frozen its agent still takes calls if the node is a namespace, but not if it is a guest.
type Node struct {
	*agent.Client

	Name string
	// Zone is "b" for every third node, and "a" for the others.
	Zone string
	// Scratch is a folder on the node for staging and target paths. Its contents survive a reboot.
	Scratch string
	// StateDir is the plugin's --state-dir, on the node.
	StateDir string
}

// Node returns a node by name. Calls to one that the lab lacks fail with agent.ErrGone.
func (l *Lab) Node(name string) *Node {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.nodes[name] == nil {
		zone := "a"
		if slices.Index(l.NodeNames(), name)%3 == 2 {
			zone = "b"
		}
		l.nodes[name] = &Node{
			Client: agent.NewClient(l.plain(l.path(name, "agent.sock"))),
			Name:   name, Zone: zone,
			Scratch: l.path(name, "disk", "scratch"), StateDir: l.path(name, "disk", "state"),
		}
	}
	return l.nodes[name]
}

func (l *Lab) isNode(name string) bool { return slices.Contains(l.NodeNames(), name) }

func (l *Lab) isGuest(name string) bool { return l.Options.Guests && l.isNode(name) }

// boot brings up a controller's or node's machine, without its driver.
func (l *Lab) boot(ctx context.Context, name string) error {
	if err := l.plugIn(ctx, name); err != nil || !l.isNode(name) {
		return err
	}
	if err := l.newBootID(name); err != nil {
		return err
	}
	var err error
	if l.Options.Guests {
		err = l.bootGuest(ctx, name)
	} else {
		err = l.startDaemon(ctx, name, machineOf(name), l.path("bin", "palisade-lab"), "agent", "--listen=unix:"+inside(name, "agent.sock"))
	}
	if err != nil {
		return err
	}
	node := l.Node(name)
	node.Disconnect()
	if err := l.awaitMachine(ctx, name, func() bool { return node.Ping(ctx) == nil }); err != nil {
		return err
	}
	return errors.Join(node.Mkdir(ctx, node.Scratch), node.Mkdir(ctx, node.StateDir))
}

// machineOf names the process that a node cannot outlive: QEMU, or else the agent. A guest's log is its console.
func machineOf(node string) string { return node + ".machine" }

func (l *Lab) awaitMachine(ctx context.Context, name string, ready func() bool) error {
	return l.withLog(machineOf(name), poll(ctx, name+" to boot", func() (bool, error) {
		if !l.daemon(machineOf(name)).Alive() {
			return false, fmt.Errorf("%s stopped as it booted", name)
		}
		return ready(), nil
	}))
}
