package admin

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Status is every volume and node.
type Status struct {
	Volumes []Volume `json:"volumes"`
	// Deleted are the volumes that undelete can bring back.
	Deleted []Volume `json:"deleted"`
	Nodes   Nodes    `json:"nodes"`
	// Pools are set by Measure.
	Pools []volume.PoolRoom `json:"pools,omitempty"`
	// Problems say why volumes cannot be read, or may be missing from the lists.
	Problems []string `json:"problems,omitempty"`

	narrowed bool
	claims   *catalog.Claims
}

// Volume is a volume, who holds it, and what is wrong with it.
type Volume struct {
	Names
	Size int64 `json:"size"`
	// Used is nil unless the volume has been measured.
	Used    *int64       `json:"used,omitempty"`
	Phase   record.Phase `json:"phase,omitempty"`
	Holders []Holder     `json:"holders"`
	// Health is empty if all is well.
	Health volume.Health `json:"health"`
	// A deleted volume is kept past KeptUntil for as long as it has Snapshots.
	Snapshots int       `json:"snapshots"`
	Deleted   time.Time `json:"deleted,omitzero"`
	KeptUntil time.Time `json:"keptUntil,omitzero"`
	// KeptFor is what else keeps a deleted volume's image, or any volume's deleted snapshots, in Ceph.
	KeptFor   []rbdbackend.Keeper `json:"keptFor,omitempty"`
	Encrypted bool                `json:"encrypted,omitempty"`
	// CephFS is nil for an image.
	CephFS *Folder `json:"cephFS,omitempty"`

	at volume.ID
	// mayMeasure is set for a CephFS volume whose use the manager can be asked for.
	mayMeasure bool
}

// Holder is a node that a volume is published to.
type Holder struct {
	Node   string         `json:"node"`
	State  record.State   `json:"state"`
	Since  time.Time      `json:"since"`
	Access volume.Access  `json:"access"`
	Client entity.Address `json:"client,omitempty"`
	// Alive is set if the node sends heartbeats.
	Alive bool `json:"alive"`
	// Reason says why the volume was taken from the node.
	Reason string `json:"reason,omitempty"`

	heartbeat record.Heartbeat
}

// Status looks at every volume and node.
func (a *Admin) Status(ctx context.Context) (*Status, error) {
	entries, err := a.volumes(ctx)
	if err != nil {
		return nil, err
	}
	nodes, err := a.nodes(ctx, anyNode)
	if err != nil {
		return nil, err
	}
	a.askDaemons(ctx, entries)
	volumes, err := forEach(ctx, a, entries, func(s *ceph.Session, e entry) (Volume, error) {
		found, err := examine(s, e, nodes)
		if err != nil && !errors.Is(err, ceph.Blocklisted) {
			found.Health = append(found.Health, state.Unreadable(err)...)
			return found, nil
		}
		return found, err
	})
	if err != nil {
		return nil, err
	}
	status := newStatus(volumes, nodes)
	status.Problems, status.claims = problemsOf(entries), sumClaims(entries)
	findings, err := otherState(ctx, a, len(entries) > 0, nodes)
	if err != nil {
		a.Warn("could not look for another state pool: " + err.Error())
	}
	for _, f := range findings {
		status.Problems = append(status.Problems, f.Message+": "+f.Fix)
	}
	return status, nil
}

// newStatus sorts the volumes into live and deleted, and counts those of each node.
func newStatus(volumes []Volume, nodes Nodes) *Status {
	status := &Status{Volumes: []Volume{}, Deleted: []Volume{}, Nodes: nodes}
	for _, v := range volumes {
		switch {
		case v.Phase == record.Purging && len(v.KeptFor) == 0: // it is about to be gone
		case v.Phase == record.Deleting, v.Phase == record.Purging:
			status.Deleted = append(status.Deleted, v)
		default:
			status.Volumes = append(status.Volumes, v)
		}
		for _, holder := range v.Holders {
			if node := nodes.named(holder.Node); node != nil && holder.State != record.Released {
				node.Volumes++
			}
		}
	}
	return status
}

// problemsOf gives the first problem of each kind in each pool, as the others are much the same.
func problemsOf(entries []entry) (problems []string) {
	type kind struct {
		place  volume.Place
		reason volume.Reason
	}
	seen := map[kind]bool{}
	for _, e := range entries {
		for _, problem := range e.daemons.problems(e.Pool) {
			if !slices.Contains(problems, problem) {
				problems = append(problems, problem)
			}
		}
		if e.rec != nil {
			continue
		}
		k := kind{identityOf(e.at).Place, state.Unreadable(e.problem)[0].Reason}
		if !seen[k] {
			seen[k] = true
			problems = append(problems, e.problem.Error())
		}
	}
	return problems
}

// forEach looks at many volumes at once, as each takes several round trips.
func forEach[T any](
	ctx context.Context, a *Admin, entries []entry, look func(*ceph.Session, entry) (T, error),
) ([]T, error) {
	results := make([]T, len(entries))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxAtOnce)
	for i, e := range entries {
		group.Go(func() (err error) {
			results[i], err = ask(ctx, a, func(s *ceph.Session) (T, error) { return look(s, e) })
			return err
		})
	}
	return results, group.Wait()
}

// examine describes a volume, and asks Ceph about its health. Call askDaemons first.
func examine(s *ceph.Session, e entry, nodes Nodes) (Volume, error) {
	found := Volume{Names: e.Names, Holders: []Holder{}, Health: volume.Health{}, at: e.at}
	if e.rec == nil {
		found.Health = state.Unreadable(e.problem)
		return found, nil
	}
	rec := e.rec
	found.Size, found.Phase, found.CephFS = rec.Spec.Size, rec.Phase, folderOf(rec.Spec)
	found.Encrypted = rec.Spec.Encrypted()
	for _, snapshot := range rec.Snapshots {
		if snapshot.State == volume.SnapshotReady && !snapshot.ForClone {
			found.Snapshots++
		}
	}
	// The holders come before any call that can fail, so that a held volume never looks free.
	for _, holder := range rec.Holders {
		heartbeat := nodes.heartbeatOf(holder.Node)
		found.Holders = append(found.Holders, Holder{
			Node: holder.Node, State: holder.State, Since: holder.Since, Access: holder.Access,
			Client: clientOf(holder), Alive: heartbeat.Silence == 0, Reason: holder.Reason, heartbeat: heartbeat,
		})
	}
	v, err := e.open(s)
	if err != nil || rec.Phase == record.Creating {
		return found, err
	}
	found.KeptFor, err = keepersOf(v, e)
	// ENOENT is for a snapshot that was removed while it was being read. That one keeps nothing.
	if volume.IgnoreNotFound(err) != nil && !errors.Is(err, syscall.ENOENT) {
		return found, err
	}
	if e.deleted() {
		found.Deleted, found.KeptUntil = rec.Deleted, rec.Deleted.Add(rec.Spec.RetainFor)
		found.mayMeasure = mayMeasure(found, e)
		return found, nil
	}
	fencer := fencing.Fencer{TakeoverAfter: silentAfter, Heartbeat: nodes.heartbeatOf, Reported: nodes.reportedHealth}
	health, err := healthOf(&fencer, v, e)
	found.Health = append(found.Health, health...)
	found.mayMeasure = mayMeasure(found, e)
	if errors.Is(err, volume.ErrNotFound) { // deleted since it was listed
		found.Phase = record.Purging
		return found, nil
	}
	return found, err
}

func keepersOf(v *state.Volume, e entry) ([]rbdbackend.Keeper, error) {
	if e.at.OnCephFS() {
		return subvolumeKeepers(v, e)
	}
	return rbdbackend.Keepers(v, e.rec)
}

func healthOf(fencer *fencing.Fencer, v *state.Volume, e entry) (volume.Health, error) {
	if e.at.OnCephFS() {
		return examineSubvolume(fencer, v, e.daemons)
	}
	return fencer.Examine(v)
}

func clientOf(holder record.Holder) entity.Address {
	if holder.Client == nil {
		return ""
	}
	return holder.Client.Address
}
