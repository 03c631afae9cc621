package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/palisade-csi/palisade/internal/lab/netns"
	"github.com/palisade-csi/palisade/internal/lab/proc"
	"github.com/palisade-csi/palisade/internal/lab/reclaim"
)

// FaultKind is a way to break or mend a target.
type FaultKind string

// Each fault can be repeated, and each cure can be applied to a healthy target.
const (
	// Freeze stops a daemon, a node's plugin and mappers, or a whole guest.
	Freeze FaultKind = "freeze"
	// Thaw ends a Freeze.
	Thaw FaultKind = "thaw"
	// Cut silently drops the packets of a node, a controller or one of several monitors.
	// It lasts until Heal, even through a reboot.
	Cut FaultKind = "cut"
	// Heal ends a Cut.
	Heal FaultKind = "heal"
	// Kill is a power loss for a node or controller, and SIGKILL for a Ceph daemon.
	Kill FaultKind = "kill"
	// Restart sends SIGKILL to the plugin or daemon alone, boots the target if it was killed, and returns when it
	// serves again. Where Ceph is within its reach, that includes being ready.
	Restart FaultKind = "restart"
)

const faultTimeout = 3 * time.Minute

// FaultKinds lists the kinds.
func FaultKinds() []FaultKind { return []FaultKind{Freeze, Thaw, Cut, Heal, Kill, Restart} }

// Targets lists what Fault can act on.
func (l *Lab) Targets() []string {
	return slices.Concat(l.NodeNames(), l.ControllerNames(), l.cephDaemons())
}

// Fault breaks or mends a node, a controller or a Ceph daemon, and returns once that has taken effect.
func (l *Lab) Fault(ctx context.Context, kind FaultKind, target string) error {
	if !slices.Contains(FaultKinds(), kind) {
		return fmt.Errorf("unknown fault %q: use freeze, thaw, cut, heal, kill or restart", kind)
	}
	if target == Mon+"-a" {
		target = Mon
	}
	if !slices.Contains(l.Targets(), target) {
		return fmt.Errorf("unknown target %q: this lab has %s", target, strings.Join(l.Targets(), ", "))
	}
	ctx, cancel := context.WithTimeout(ctx, faultTimeout)
	defer cancel()
	unlock, err := lock(ctx, l.path("pids", target+".lock"))
	if err != nil {
		return err
	}
	defer unlock()
	if slices.Contains(l.cephDaemons(), target) {
		err = l.faultCeph(ctx, kind, target)
	} else {
		err = l.faultHost(ctx, kind, target)
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", kind, target, err)
	}
	return nil
}

func (l *Lab) faultHost(ctx context.Context, kind FaultKind, host string) error {
	switch kind {
	case Kill:
		return l.powerOff(ctx, host)
	case Restart:
		return l.restartDriver(ctx, host)
	case Cut, Heal:
		return l.setCut(ctx, host, kind == Cut)
	default:
		if l.marked(host, Kill) {
			return nil
		}
		return l.setFrozen(ctx, host, kind == Freeze)
	}
}

func (l *Lab) setCut(ctx context.Context, host string, cut bool) error {
	if err := l.mark(host, Cut, cut); err != nil || l.marked(host, Kill) {
		return err
	}
	return l.applyLink(ctx, host)
}

func (l *Lab) setFrozen(ctx context.Context, host string, frozen bool) error {
	if err := l.mark(host, Freeze, frozen); err != nil {
		return err
	}
	if l.usesHostKRBD(host) {
		if err := l.applyLink(ctx, host); err != nil {
			return err
		}
	}
	if !frozen {
		return proc.SignalAll(syscall.SIGCONT, l.freezable(host)...)
	}
	// Twice, for a mapper that was being started during the first pass.
	return errors.Join(proc.Freeze(ctx, l.freezable(host)...), proc.Freeze(ctx, l.freezable(host)...))
}

func (l *Lab) freezable(host string) []proc.Process {
	if l.isGuest(host) {
		return []proc.Process{l.daemon(machineOf(host))}
	}
	return slices.DeleteFunc(proc.InNamespace(l.namespace(host)), func(p proc.Process) bool {
		return p.Executable() != l.path("bin", "palisade") && filepath.Base(p.Executable()) != "ceph-fuse"
	})
}

// powerOff discards the host's network stack too, with whatever its sockets still hold.
func (l *Lab) powerOff(ctx context.Context, host string) error {
	owner := reclaim.Owner{Dir: l.path(host), FSID: l.FSID, Addresses: l.addresses(host)}
	if l.usesHostKRBD(host) {
		// Stopped first, or the plugin would see its mappings fail and tell Ceph.
		if err := proc.Freeze(ctx, l.freezable(host)...); err != nil {
			return err
		}
		if err := l.dropHostMappings(ctx, host, owner); err != nil {
			return errors.Join(err, l.setFrozen(ctx, host, l.marked(host, Freeze)))
		}
	}
	if err := errors.Join(l.mark(host, Kill, true), l.mark(host, Freeze, false), l.unplug(ctx, host)); err != nil {
		return err
	}
	if err := evict(ctx, owner, l.namespace(host)); err != nil {
		return err
	}
	return errors.Join(netns.Remove(l.namespace(host)), os.RemoveAll(l.pidFile(host)))
}

func (l *Lab) restartDriver(ctx context.Context, name string) error {
	switch {
	case l.marked(name, Kill):
		// Power off again, in case an earlier boot was interrupted.
		if err := l.powerOff(ctx, name); err != nil {
			return err
		}
		if err := l.boot(ctx, name); err != nil {
			return err
		}
	case l.isGuest(name) && l.marked(name, Freeze):
		return errors.New("the whole guest is frozen: thaw or kill it first")
	default:
		if err := l.StopDriver(ctx, name); err != nil {
			return err
		}
	}
	if err := errors.Join(l.mark(name, Kill, false), l.startDriver(ctx, name)); err != nil {
		return err
	}
	cutOff := l.marked(name, Cut) || (l.marked(name, Freeze) && l.usesHostKRBD(name))
	if err := l.awaitProbe(ctx, name, false); err != nil || cutOff || !l.cephCanServe() {
		return err
	}
	// It serves. It may still never be ready, for a cause that the lab cannot see, such as a changed key or cluster file.
	patience, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	if err := l.AwaitReady(patience, name); patience.Err() == nil {
		return err
	}
	return ctx.Err()
}

func (l *Lab) faultCeph(ctx context.Context, kind FaultKind, name string) error {
	if kind == Cut || kind == Heal {
		if l.cephHostOf(name) == CephHost {
			return errors.New("it shares its address with Ceph's other daemons: freeze it, or cut a node or controller")
		}
		return l.setCut(ctx, name, kind == Cut)
	}
	if err := l.mark(name, Freeze, kind == Freeze); err != nil {
		return err
	}
	switch kind {
	case Freeze:
		return proc.Freeze(ctx, l.daemon(name))
	case Thaw:
		return l.daemon(name).Signal(syscall.SIGCONT)
	case Kill:
		return proc.Kill(ctx, l.daemon(name))
	default:
		return l.restartCephDaemon(ctx, name)
	}
}

func (l *Lab) restartCephDaemon(ctx context.Context, name string) error {
	switch {
	case l.isMonitor(name):
		return l.restartMonitor(ctx, name)
	case slices.Contains(l.MDSNames(), name):
		return l.restartMDS(ctx, name)
	case name == Manager:
		if err := l.replaceCephDaemon(ctx, name); err != nil || !l.cephCanServe() {
			return err
		}
		return l.awaitVolumesModule(ctx)
	}
	return l.restartOSD(ctx, name)
}

func (l *Lab) replaceCephDaemon(ctx context.Context, name string) error {
	if err := proc.Kill(ctx, l.daemon(name)); err != nil {
		return err
	}
	return l.startCephDaemon(ctx, name)
}

// restartMonitor waits for the monitor to join the quorum, unless other faults keep it from that.
func (l *Lab) restartMonitor(ctx context.Context, name string) error {
	if err := l.replaceCephDaemon(ctx, name); err != nil || l.marked(name, Cut) || !l.quorumPossible() {
		return err
	}
	return l.awaitMonitor(ctx, name)
}

func (l *Lab) restartOSD(ctx context.Context, name string) error {
	if !l.quorumPossible() {
		return errors.New("an OSD cannot start without a quorum of monitors: thaw, heal or restart them first")
	}
	id := slices.Index(l.OSDNames(), name)
	before, err := l.ceph().OSDUpSince(ctx, id)
	if err != nil {
		return err
	}
	if err := l.replaceCephDaemon(ctx, name); err != nil {
		return err
	}
	return l.withLog(name, poll(ctx, name, func() (bool, error) {
		if !l.daemon(name).Alive() {
			return false, errors.New("it exited")
		}
		since, err := l.ceph().OSDUpSince(ctx, id)
		return since > before, err
	}))
}

// mark records whether a fault is in force, for other processes that open the lab.
func (l *Lab) mark(target string, kind FaultKind, on bool) error {
	if on {
		return os.WriteFile(l.markFile(target, kind), nil, 0o644)
	}
	return os.RemoveAll(l.markFile(target, kind))
}

func (l *Lab) marked(target string, kind FaultKind) bool {
	_, err := os.Stat(l.markFile(target, kind))
	return !errors.Is(err, fs.ErrNotExist)
}

func (l *Lab) markFile(target string, kind FaultKind) string {
	return l.path("pids", target+"."+string(kind))
}

func lock(ctx context.Context, path string) (unlock func(), err error) {
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	err = poll(ctx, "another command to finish", func() (bool, error) {
		return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil, nil
	})
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return func() { _ = file.Close() }, nil
}
