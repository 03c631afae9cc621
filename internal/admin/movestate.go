package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// stateMove plans to move the state from old's state pool to Admin's.
type stateMove struct {
	*Admin
	old  *Admin
	from ceph.PoolRef
	plan *Plan
}

// MoveState plans to take over the state in another pool: all of it, or that of one volume if a name is given.
// An empty cluster means the home cluster.
func (a *Admin) MoveState(ctx context.Context, cluster, pool, name string) (*Plan, error) {
	config := a.Ceph.Config
	config.StatePool = pool
	config.HomeCluster = cmp.Or(cluster, config.HomeCluster)
	old := *a
	old.Ceph = ceph.NewClient(config)
	defer old.Ceph.Close()
	m := &stateMove{Admin: a, old: &old, plan: newPlan()}
	own, err := ask(ctx, a, state.OwnPoolRef)
	if err != nil {
		return nil, err
	}
	m.from, err = ask(ctx, a, func(s *ceph.Session) (ceph.PoolRef, error) {
		move, err := m.open(s)
		if err != nil {
			return ceph.PoolRef{}, err
		}
		return move.From.Ref()
	})
	if err != nil {
		return nil, err
	}
	if m.from.Same(own) {
		return nil, volume.ErrInvalid.Errorf(
			"--from is %s, the state pool itself: give the new one as --state-pool", pool)
	}
	description := fmt.Sprintf("copy the fences from pool %s to pool %s", m.from, own)
	m.add(Step{Action: "copy-ledger", Description: description}, state.Move.CopyLedger)
	if name != "" {
		return m.plan, m.planVolume(ctx, name)
	}
	return m.plan, m.planAll(ctx)
}

func (m *stateMove) open(s *ceph.Session) (state.Move, error) {
	link, err := s.Link(m.old.Ceph.HomeCluster)
	if err != nil {
		return state.Move{}, err
	}
	from, err := link.PoolNamed("--from", m.old.Ceph.StatePool, link.Cluster().Namespace)
	return state.Move{Session: s, From: from}, err
}

func (m *stateMove) add(step Step, run func(state.Move) error) {
	m.plan.add(step, func(s *ceph.Session) error {
		move, err := m.open(s)
		if err != nil {
			return err
		}
		return run(move)
	})
}

func (m *stateMove) planAll(ctx context.Context) error {
	nodes, err := m.old.nodes(ctx, anyNode)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(nodes, func(n Node) bool { return n.Alive }); i >= 0 {
		return volume.ErrRefused.Errorf("node %q still sends its heartbeats to pool %s, and would look dead after the "+
			"move: give every driver that uses that pool the new ceph.statePool, and try again after %s",
			nodes[i].ID, m.from, silentAfter)
	}
	clusters, err := m.Ceph.Clusters()
	if err != nil {
		return err
	}
	for _, cluster := range clusters {
		err := m.planCluster(ctx, cluster.ID)
		if err == nil {
			err = m.planFilesystems(ctx, cluster.ID)
		}
		if errors.Is(err, volume.ErrUnavailable) {
			m.leaveOut("cluster "+cluster.ID, err)
		} else if err != nil {
			return err
		}
	}
	description := fmt.Sprintf("move the other tables, and leave pool %s with no state", m.from)
	m.add(Step{Action: "move-tables", Description: description}, state.Move.Tables)
	return nil
}

// planCluster looks at every image, as the tables do not list all that have a record.
func (m *stateMove) planCluster(ctx context.Context, cluster string) error {
	unread := map[string]error{}
	images, err := fromCluster(ctx, m.Admin, cluster, func(link *ceph.Link) (images []entry, _ error) {
		pools, err := state.RBDPools(link)
		if err != nil {
			return nil, err
		}
		for _, pool := range pools {
			ids, err := rbd.In(pool).ImageIDs()
			if volume.KeyRefused(err) || errors.Is(err, volume.ErrUnavailable) {
				unread[pool.Name] = err
			} else if err != nil {
				return nil, err
			}
			for _, id := range ids {
				images = append(images, entry{at: volume.ID{Place: pool.Place, Image: id}})
			}
		}
		return images, nil
	})
	if err != nil {
		return err
	}
	for _, pool := range slices.Sorted(maps.Keys(unread)) {
		m.leaveOut("pool "+pool, unread[pool])
	}
	return m.addMarked(ctx, images)
}

// planFilesystems looks at every record of the filesystems that the key sees, and of those that the old pool lists.
func (m *stateMove) planFilesystems(ctx context.Context, cluster string) error {
	places, err := ask(ctx, m.old, func(s *ceph.Session) ([]volume.Place, error) { return recordPlaces(s, cluster) })
	if err != nil {
		return err
	}
	for _, place := range places {
		ids, err := ask(ctx, m.Admin, func(s *ceph.Session) ([]volume.ID, error) {
			pool, err := s.Pool(place)
			if err != nil {
				return nil, volume.IgnoreNotFound(err)
			}
			return state.RecordsIn(pool)
		})
		if volume.KeyRefused(err) || errors.Is(err, volume.ErrUnavailable) {
			m.leaveOut(fmt.Sprintf("the filesystem on pool %d", place.Pool), err)
			continue
		}
		subvolumes := make([]entry, len(ids))
		for i, id := range ids {
			subvolumes[i] = entry{Names: Names{ID: id.String()}, at: id}
		}
		if err := cmp.Or(err, m.addMarked(ctx, subvolumes)); err != nil {
			return err
		}
	}
	return nil
}

func recordPlaces(s *ceph.Session, cluster string) (places []volume.Place, _ error) {
	pools, poolsErr := recordPools(s, cluster)
	for _, name := range slices.Sorted(maps.Keys(pools)) {
		places = append(places, pools[name].Place)
	}
	listed, listedErr := state.Volumes.List(s, "", "", 0)
	for _, handle := range keys(listed) {
		id, _ := volume.ParseID(handle) // an inherited volume's handle does not say where its record is
		if place := identityOf(id).Place; id.OnCephFS() && id.Cluster == cluster && !slices.Contains(places, place) {
			places = append(places, place)
		}
	}
	return places, errors.Join(poolsErr, listedErr)
}

// addMarked adds a step for each of the volumes that belongs to the old state pool.
func (m *stateMove) addMarked(ctx context.Context, images []entry) error {
	marked, err := forEach(ctx, m.Admin, images, func(s *ceph.Session, image entry) (bool, error) {
		v, err := image.open(s)
		if err != nil {
			return false, err
		}
		return v.Marked(m.from)
	})
	for i, image := range images {
		if marked[i] {
			m.addVolume(image, state.Move.ChangeMark)
		}
	}
	return err
}

// leaveOut warns of a pool or cluster that cannot be read. The rest still moves, because the driver refuses each
// volume until it has. A pool that the key may not read is no failure: it may be somebody else's.
func (m *stateMove) leaveOut(what string, cause error) {
	warning := fmt.Sprintf("if %s has volumes to move, run this again once it can be read: %v", what, cause)
	m.plan.Warnings = append(m.plan.Warnings, warning)
	if errors.Is(cause, volume.ErrUnavailable) {
		m.plan.incomplete = volume.ErrUnavailable.Errorf("%s", warning)
	}
}

func (m *stateMove) addVolume(e entry, run func(state.Move, *state.Volume) error) {
	description := fmt.Sprintf("hand volume %s to pool %s", e.title(), m.Ceph.StatePool)
	m.add(Step{Action: "move-volume", Volume: e.at.String(), Description: description}, func(move state.Move) error {
		v, err := e.open(move.Session)
		if err != nil {
			return err
		}
		return run(move, v)
	})
}

// planVolume is for a volume that passes from one installation to another, while both go on.
func (m *stateMove) planVolume(ctx context.Context, name string) error {
	e, err := m.old.find(ctx, name, false)
	if err != nil {
		return err
	}
	if errors.Is(e.problem, state.ErrOtherStatePool) {
		// An interrupted run may have marked the volume as the new pool's, and not yet moved its listing.
		e, err = ask(ctx, m.Admin, func(s *ceph.Session) (entry, error) { return read(s, e.ID) })
		if err != nil {
			return err
		}
		m.addVolume(e, func(move state.Move, _ *state.Volume) error { return move.VolumeRows(e.at, e.ID) })
		return e.problem
	}
	switch {
	case e.problem != nil:
		return e.problem
	case e.rec.Phase == record.Creating:
		return volume.ErrRefused.Errorf("volume %s is still being created, and can move once it is ready", e.title())
	case len(e.rec.Holders) > 0 || !e.rec.Settled():
		return volume.ErrRefused.Errorf("volume %s is attached, or being fenced: stop its pods before it moves",
			e.title())
	case len(e.rec.Snapshots) > 0 || e.rec.Parent != nil:
		return volume.ErrRefused.Errorf("volume %s has snapshots or a parent, so it moves only with all the state",
			e.title())
	}
	m.addVolume(e, func(move state.Move, v *state.Volume) error { return move.Volume(v, e.ID, e.rec) })
	return nil
}
