package node

import (
	"context"
	"log/slog"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state/heartbeat"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	healthInterval = 2 * heartbeat.Interval
	// Each try of a key is a new session with a monitor.
	keyTryInterval = time.Minute
)

// healthReporter puts what only this node can see of its volumes into its heartbeat, for controllers and operators.
type healthReporter struct {
	*Service
	// wasDead holds the volumes that had dead targets in the last round, by handle.
	wasDead map[string]bool
}

func (r *healthReporter) round(ctx context.Context) {
	r.heartbeat.Report(r.examineAll(ctx))
}

func (r *healthReporter) examineAll(ctx context.Context) (map[string]volume.Health, map[string]volume.DeadTargets) {
	attachments := r.state.attachments()
	r.stalls.observe(attachments, blockdev.Device.Activity, time.Now())
	var mounts filesystem.Mounts
	if len(attachments) > 0 {
		var err error
		mounts, err = filesystem.ReadMounts()
		if err != nil {
			slog.Debug("could not read the mount table", "error", err)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	unwell, dead := map[string]volume.Health{}, map[string]volume.DeadTargets{}
	isDead := map[string]bool{}
	for _, a := range attachments {
		health := r.localHealth(a, mounts)
		if a.Phase == phaseStaged || a.Phase == phaseUnstaging {
			health.Merge(r.keys.health(ctx, a, keyTryInterval))
		}
		if len(health) > 0 && r.state.stillShows(a) {
			unwell[a.Handle] = health
		}
		if targets := a.deadTargets(health); len(targets.Paths) > 0 && r.state.stillShows(a) {
			// Pods are evicted on this, so it must be seen twice: one look at the kernel can fail.
			isDead[a.Handle] = true
			if r.wasDead[a.Handle] {
				dead[a.Handle] = targets
			}
		}
	}
	r.wasDead = isDead
	return unwell, dead
}

// deadTargets returns all targets if the mapping or its filesystem has died, and otherwise those on an earlier mapping.
func (a *attachment) deadTargets(health volume.Health) volume.DeadTargets {
	dead, all := volume.DeadTargets{Cause: errStaleTarget.Error()}, false
	for _, condition := range health {
		switch condition.Reason {
		case volume.MappingFenced, volume.MappingGone:
			dead.Cause, all = strings.TrimSuffix(condition.Message, adviseRestart), true
		case volume.FilesystemReadOnly:
			dead.Cause, all = "its filesystem has stopped taking writes", true
		default:
		}
	}
	for _, t := range a.Targets {
		if t.Ready && (all || t.Stale) {
			dead.Paths = append(dead.Paths, t.Path)
		}
	}
	return dead
}

// stillShows is false for a volume that was unstaged while it was looked at, and so seemed unwell.
func (d *stateDir) stillShows(seen *attachment) bool {
	current, _ := d.load(seen.Handle)
	return current != nil && current.Phase == seen.Phase && current.Mapping == seen.Mapping
}
