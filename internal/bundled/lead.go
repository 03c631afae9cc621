package bundled

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/kube/bundledstate"
	"github.com/palisade-csi/palisade/internal/stopwatch"
)

const (
	// configMapDelay is how long a kubelet may take to show a pod a changed ConfigMap.
	configMapDelay = 2 * time.Minute
	// With Ceph's own 50 tries, a node that is a tenth of another's size leaves some data without its third copy.
	placementTries = 500
)

// term is what an agent remembers for as long as its monitor leads, so that it runs each ceph command only once.
type term struct {
	admitted    admission
	hasDefaults bool
	release     string
	clusterFile stopwatch.Stopwatch[string]
}

// lead brings Ceph in line with the values. Should two agents lead for a moment, they make the same changes.
func (a *Agent) lead(ctx context.Context, c cluster) error {
	// The reports are read after Ceph, so they name every OSD that was seen.
	v, err := a.readView(ctx)
	if err != nil {
		return err
	}
	c.spec, c.reports = v.Spec, v.Reports
	clusterFile, err := a.shareMonitors(ctx, v, c.driverMonitors())
	if err != nil {
		return err
	}
	if err := errors.Join(a.admitDriver(ctx, v, c.rbdPools()), a.setDefaults(ctx)); err != nil {
		return err
	}
	if c.placementTries < placementTries {
		err = a.step("set-tries", a.ceph.SetPlacementTries(ctx, placementTries))
	}
	p := decide(c, a.term.clusterFile.Observe(clusterFile, time.Now()) > configMapDelay)
	for _, node := range c.spec.Nodes {
		if !c.hasReported(node.Name) {
			p.note(a.whyAbsent(ctx, node))
		}
	}
	for _, change := range p.changes {
		slog.Info("changing Ceph", "command", "ceph "+strings.Join(change.args, " "))
		err = errors.Join(err, a.step(change.step, a.ceph.Ceph(ctx, change.args...)))
	}
	if len(p.changes) == 0 {
		err = errors.Join(err, a.requireRelease(ctx, c), a.rollOut(ctx, &p))
	}
	return errors.Join(err, a.shareSummary(ctx, v, p.summary()))
}

// setDefaults leaves alone what an administrator has set with "ceph config set".
func (a *Agent) setDefaults(ctx context.Context) error {
	if a.term.hasDefaults {
		return nil
	}
	const name = "defaults.conf"
	err := a.scratch.write(name, defaults)
	if err == nil {
		err = a.ceph.Ceph(ctx, "config", "assimilate-conf", "-i", a.scratch.path(name))
	}
	a.term.hasDefaults = err == nil
	return a.step("set-defaults", err)
}

// requireRelease records the release once all OSDs run it. Ceph upgrades only from the two before its own, and goes by
// the one that is recorded.
func (a *Agent) requireRelease(ctx context.Context, c cluster) error {
	if len(c.versions) != 1 || !all(c.osds, func(osd osdState) bool { return osd.up }) {
		return nil
	}
	// As in "ceph version 20.2.4 (HASH) tentacle (stable)".
	_, afterHash, _ := strings.Cut(c.versions[0], ") ")
	release, _, _ := strings.Cut(afterHash, " ")
	if release == a.term.release {
		return nil
	}
	err := a.ceph.Ceph(ctx, "osd", "require-osd-release", release)
	if err == nil {
		a.term.release = release
	}
	return err
}

func (a *Agent) shareSummary(ctx context.Context, v view, summary bundledstate.Summary) (err error) {
	summary.Directory = a.Directory
	for node := range v.Reports {
		if _, listed := v.Spec.node(node); !listed && !slices.Contains(summary.Members, node) {
			err = errors.Join(err, a.stateStore().Forget(ctx, node))
		}
	}
	if a.notes.Observe(strings.Join(summary.Notes, "; "), time.Now()) >= lastingAfter {
		for _, note := range summary.Notes {
			a.record("LabCephWaiting", note)
		}
	}
	if reflect.DeepEqual(summary, v.Summary) {
		return err
	}
	return errors.Join(err, a.stateStore().PutSummary(ctx, summary))
}
