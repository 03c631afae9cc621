package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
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
	// Problems say why volumes cannot be read, or may be missing from the lists.
	Problems []string `json:"problems,omitempty"`
}

// Volume is a volume, who holds it, and what is wrong with it.
type Volume struct {
	Names
	Size    int64        `json:"size"`
	Phase   record.Phase `json:"phase,omitempty"`
	Holders []Holder     `json:"holders"`
	// Health is empty if all is well.
	Health volume.Health `json:"health"`
	// A deleted volume outlasts KeptUntil while it has Snapshots.
	Snapshots int       `json:"snapshots"`
	Deleted   time.Time `json:"deleted,omitzero"`
	KeptUntil time.Time `json:"keptUntil,omitzero"`
	// KeptFor is what else keeps a deleted volume's image, or any volume's deleted snapshots, in Ceph.
	KeptFor []rbdbackend.Keeper `json:"keptFor,omitempty"`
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

	beat record.Heartbeat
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
	volumes, err := forEach(ctx, a, entries, func(s *ceph.Session, e entry) (Volume, error) {
		found, err := examine(s, e, nodes)
		if err != nil && !errors.Is(err, ceph.Blocklisted) {
			found.Health, err = append(found.Health, state.Unreadable(err)...), nil
		}
		return found, err
	})
	if err != nil {
		return nil, err
	}
	status := &Status{Volumes: []Volume{}, Deleted: []Volume{}, Nodes: nodes, Problems: problemsOf(entries)}
	findings, err := a.otherState(ctx, len(entries) > 0, nodes)
	if err != nil {
		a.Warn("could not look for another state pool: " + err.Error())
	}
	for _, f := range findings {
		status.Problems = append(status.Problems, f.Message+": "+f.Fix)
	}
	for _, v := range volumes {
		switch {
		case v.Phase == record.Purging && len(v.KeptFor) == 0:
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
	return status, nil
}

// problemsOf gives the first problem of each kind in each pool, as the others are much the same.
func problemsOf(entries []entry) (problems []string) {
	type kind struct {
		place  volume.Place
		reason volume.Reason
	}
	seen := map[kind]bool{}
	for _, e := range entries {
		if e.rec != nil {
			continue
		}
		if k := (kind{e.at.Place, state.Unreadable(e.problem)[0].Reason}); !seen[k] {
			seen[k] = true
			problems = append(problems, e.problem.Error())
		}
	}
	return problems
}

// forEach looks at many volumes at once, as each takes several round trips.
func forEach[T any](ctx context.Context, a *Admin, entries []entry, look func(*ceph.Session, entry) (T, error)) ([]T, error) {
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

func examine(s *ceph.Session, e entry, nodes Nodes) (Volume, error) {
	found := Volume{Names: e.Names, Holders: []Holder{}, Health: volume.Health{}}
	if e.rec == nil {
		found.Health = state.Unreadable(e.problem)
		return found, nil
	}
	rec := e.rec
	found.Size, found.Phase = rec.Spec.Size, rec.Phase
	for _, snapshot := range rec.Snapshots {
		if snapshot.State == volume.SnapshotReady && !snapshot.ForClone {
			found.Snapshots++
		}
	}
	v, err := e.open(s)
	if err == nil {
		found.KeptFor, err = rbdbackend.Keepers(v, rec)
	}
	// A snapshot that goes while it is read keeps nothing.
	if err != nil && (v == nil || !errors.Is(err, volume.ErrNotFound)) {
		return found, err
	}
	if e.deleted() {
		found.Deleted, found.KeptUntil = rec.Deleted, rec.Deleted.Add(rec.Spec.RetainFor)
		return found, nil
	}
	for _, holder := range rec.Holders {
		beat := nodes.beat(holder.Node)
		found.Holders = append(found.Holders, Holder{
			Node: holder.Node, State: holder.State, Since: holder.Since, Access: holder.Access,
			Client: clientOf(holder), Alive: beat.Silence == 0, Reason: holder.Reason, beat: beat,
		})
	}
	health, err := (&fencing.Fencer{TakeoverAfter: silentAfter, Heartbeat: nodes.beat, Reported: nodes.reported}).Examine(v)
	found.Health = append(found.Health, health...)
	if errors.Is(err, volume.ErrNotFound) { // deleted since it was listed
		found.Phase, err = record.Purging, nil
	}
	return found, err
}

func clientOf(holder record.Holder) entity.Address {
	if holder.Client == nil {
		return ""
	}
	return holder.Client.Address
}

func (s *Status) String() string {
	var out page
	var volumes, deleted, nodes [][]string
	for _, v := range s.Volumes {
		var holders, since []string
		for _, holder := range v.Holders {
			name := s.shortName(holder.Node)
			if holder.State != record.Granted {
				name += fmt.Sprintf(" (%s)", holder.State)
			}
			holders, since = append(holders, name), append(since, ago(time.Since(holder.Since)))
		}
		volumes = append(volumes, []string{
			v.String(), v.Claim, quantity(v.Size).String(), strings.Join(holders, ", "), strings.Join(since, ", "), v.verdict(),
		})
	}
	for _, v := range s.Deleted {
		deleted = append(deleted, []string{v.String(), v.Claim, quantity(v.Size).String(), ago(time.Since(v.Deleted)), v.kept()})
	}
	for _, node := range s.Nodes {
		topology := maps.Clone(node.Topology)
		delete(topology, volume.CephDomain)
		nodes = append(nodes, []string{
			s.shortName(node.ID), node.Host, strings.Trim(topology.String(), "{}"), string(node.Mounter),
			strconv.Itoa(node.Volumes), describeHeartbeat(s.Nodes.beat(node.ID)),
		})
	}
	if len(volumes) == 0 {
		out.line("There are no volumes.")
	}
	out.table([]string{"VOLUME", "CLAIM", "SIZE", "HOLDER", "SINCE", "HEALTH"}, volumes)
	out.table([]string{"DELETED VOLUME", "CLAIM", "SIZE", "DELETED", "KEPT"}, deleted)
	out.table([]string{"NODE", "HOST", "TOPOLOGY", "MOUNTER", "VOLUMES", "HEARTBEAT"}, nodes)
	var kept []string
	for _, v := range s.Volumes {
		// A clone that reads from its source is the usual case, and "palisade who" lists those.
		if keepers := slices.DeleteFunc(slices.Clone(v.KeptFor), isClone); len(keepers) > 0 {
			kept = append(kept, fmt.Sprintf("%s keeps deleted snapshots for %s", v, listKeepers(keepers)))
		}
	}
	out.list("Kept:", kept)
	out.list("Problems:", s.Problems)
	return out.String()
}

// shortName leaves out the instance, a long UID, where all nodes have the same.
func (s *Status) shortName(id string) string {
	instance := strings.TrimPrefix(id, nodeName(id))
	if slices.ContainsFunc(s.Nodes, func(n Node) bool { return n.ID != nodeName(n.ID)+instance }) {
		return id
	}
	return nodeName(id)
}

func (v Volume) verdict() string {
	var reasons []string
	for _, condition := range v.Health {
		reasons = append(reasons, string(condition.Reason))
	}
	return cmp.Or(strings.Join(slices.Compact(reasons), ", "), "ok")
}

func (v Volume) kept() string {
	switch {
	case v.Phase != record.Purging && time.Now().Before(v.KeptUntil):
		return "until " + stamp(v.KeptUntil)
	case v.Snapshots > 0:
		return "for its " + count(v.Snapshots, "snapshot")
	case len(v.KeptFor) > 0:
		return "for " + listKeepers(v.KeptFor)
	}
	return "no longer"
}

func isClone(keeper rbdbackend.Keeper) bool { return keeper.Kind == rbdbackend.Clone }

func listKeepers(keepers []rbdbackend.Keeper) string {
	if len(keepers) == 1 {
		return keepers[0].String()
	}
	return fmt.Sprintf("%s, and %d more", keepers[0], len(keepers)-1)
}

func describeHeartbeat(beat record.Heartbeat) string {
	switch {
	case !beat.Known:
		return "none"
	case beat.Silence > 0:
		return "silent, last " + ago(beat.Age)
	}
	return ago(beat.Age)
}
