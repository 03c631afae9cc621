package node

import (
	"slices"

	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

func (t target) String() string {
	if t.Pod == "" {
		return t.Path
	}
	return t.Path + " for pod " + t.Pod
}

// liveTargets returns the targets that are mounted, on the current mapping.
func (a *attachment) liveTargets() ([]target, error) {
	if len(a.Targets) == 0 {
		return nil, nil
	}
	mounts, err := filesystem.ReadMounts()
	gone := func(t target) bool { return t.Stale || !mounts.Has(t.Path) }
	return slices.DeleteFunc(slices.Clone(a.Targets), gone), err
}

// hasMountedTarget reports whether any target, stale or not, may still be mounted.
func (a *attachment) hasMountedTarget() bool {
	if len(a.Targets) == 0 {
		return false
	}
	mounts, err := filesystem.ReadMounts()
	return err != nil || slices.ContainsFunc(a.Targets, func(t target) bool { return mounts.Has(t.Path) })
}

// staleTargets returns the targets as the next mapping inherits them.
func (a *attachment) staleTargets() []target {
	targets := slices.Clone(a.Targets)
	for i := range targets {
		targets[i].Stale = true
	}
	return targets
}

func (a *attachment) without(path string) []target {
	return slices.DeleteFunc(slices.Clone(a.Targets), func(t target) bool { return t.Path == path })
}

// targetAt returns the target at a path, if there is one.
func (a *attachment) targetAt(path string) (_ target, exists bool) {
	for _, t := range a.Targets {
		if t.Path == path {
			return t, true
		}
	}
	return target{}, false
}

func (a *attachment) isStaleAt(path string) bool {
	t, _ := a.targetAt(path)
	return t.Stale
}

// has reports whether the volume is staged or published at a path.
func (a *attachment) has(path string) bool {
	_, published := a.targetAt(path)
	return published || a.StagingPath == path
}

// publishes reports whether a volume other than the one named has that path.
func (d *stateDir) publishes(path, except string) bool {
	return slices.ContainsFunc(d.attachments(), func(a *attachment) bool { return a.Handle != except && a.has(path) })
}
