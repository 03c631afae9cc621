package node

import (
	"context"
	"fmt"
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
	// stalledAfter is longer than a group snapshot may pause a volume.
	stalledAfter = 20 * time.Second
)

// watchHealth puts what only this node can see of its volumes into its heartbeat, for controllers and operators.
func (s *Service) watchHealth(ctx context.Context) {
	var wasDead map[string]bool
	every(ctx, healthInterval, func() {
		attachments := s.state.attachments()
		s.watchStalls(attachments)
		var mounts filesystem.Mounts
		if len(attachments) > 0 {
			var err error
			if mounts, err = filesystem.ReadMounts(); err != nil {
				slog.Debug("could not read the mount table", "error", err)
			}
		}
		round, cancel := context.WithTimeout(ctx, inspectTimeout)
		defer cancel()
		unwell, dead := map[string]volume.Health{}, map[string]volume.DeadTargets{}
		isDead := map[string]bool{}
		for _, a := range attachments {
			health := s.localHealth(a, mounts)
			if a.Phase == staged || a.Phase == unstaging {
				health.Merge(s.keyHealth(round, a, keyTryInterval))
			}
			if len(health) > 0 && s.stillShows(a) {
				unwell[a.Handle] = health
			}
			if targets := a.deadTargets(health); len(targets.Paths) > 0 && s.stillShows(a) {
				// Pods are evicted on this, so it must be seen twice: one look at the kernel can fail.
				isDead[a.Handle] = true
				if wasDead[a.Handle] {
					dead[a.Handle] = targets
				}
			}
		}
		wasDead = isDead
		s.heart.Report(unwell, dead)
	})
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
func (s *Service) stillShows(seen *attachment) bool {
	current, _ := s.state.load(seen.Handle)
	return current != nil && current.Phase == seen.Phase && current.Mapping == seen.Mapping
}

func every(ctx context.Context, interval time.Duration, round func()) {
	for {
		round()
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
		}
	}
}

// stallWatch notices requests that wait while none of their kind ends. Reads go on in a full pool, so each has its own.
type stallWatch struct{ reads, writes progress }

type progress struct {
	ended uint64
	// waitingSince is zero while nothing waits.
	waitingSince time.Time
}

func (p *progress) observe(activity blockdev.Activity, now time.Time) {
	switch {
	case activity.Waiting == 0:
		p.waitingSince = time.Time{}
	case activity.Ended != p.ended || p.waitingSince.IsZero():
		p.waitingSince = now
	}
	p.ended = activity.Ended
}

func (p *progress) stalled() bool {
	return !p.waitingSince.IsZero() && time.Since(p.waitingSince) >= stalledAfter
}

func (s *Service) watchStalls(attachments []*attachment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stalls := map[string]*stallWatch{}
	for _, a := range attachments {
		reads, writes, err := a.Device.Activity()
		if err != nil {
			continue // it has no device just now
		}
		watch := s.stalls[a.Mapping]
		if watch == nil {
			watch = &stallWatch{}
		}
		watch.reads.observe(reads, time.Now())
		watch.writes.observe(writes, time.Now())
		stalls[a.Mapping] = watch
	}
	s.stalls = stalls
}

func (s *Service) stallHealth(a *attachment) (health volume.Health) {
	s.mu.Lock()
	defer s.mu.Unlock()
	watch := s.stalls[a.Mapping]
	if watch == nil {
		return nil
	}
	for _, each := range []struct {
		kind string
		progress
	}{{"reads", watch.reads}, {"writes", watch.writes}} {
		if each.stalled() {
			health.Add(volume.Degraded, volume.IOStalled, fmt.Sprintf(`%s have waited for Ceph since %s: see "ceph health detail"`,
				each.kind, each.waitingSince.UTC().Format(time.RFC3339)))
		}
	}
	return health
}
