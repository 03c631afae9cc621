package admin

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// measureTime bounds what Measure adds to a status. Large images that have no object map would take minutes.
const measureTime = 5 * time.Second

// Measure fills in what the status's volumes use, and how full the pools are.
// It leaves out what it cannot learn in time.
func (a *Admin) Measure(ctx context.Context, status *Status) {
	ctx, cancel := context.WithTimeout(ctx, measureTime)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(maxAtOnce)
	group.Go(func() (err error) {
		status.Pools, err = roomOf(ctx, a, status.claims)
		return err
	})
	for _, volumes := range [][]Volume{status.Volumes, status.Deleted} {
		for i := range volumes {
			group.Go(func() error {
				volumes[i].measure(ctx, a)
				return nil
			})
		}
	}
	if err := group.Wait(); err != nil {
		a.Warn("could not read how full every pool is: " + err.Error())
	}
}

// measure leaves Used nil after a failure. The volume's health already tells of one that lasts.
func (v *Volume) measure(ctx context.Context, a *Admin) {
	if v.Phase == "" || v.CephFS != nil && !v.mayMeasure || ctx.Err() != nil {
		return
	}
	at := v.at
	used, err := ask(ctx, a, func(s *ceph.Session) (int64, error) {
		opened, err := state.Open(s, at)
		if err != nil {
			return 0, err
		}
		if at.OnCephFS() {
			return usedBySubvolume(opened)
		}
		return opened.Image().Used()
	})
	if err == nil {
		v.Used = &used
	}
}

func sumClaims(entries []entry) *catalog.Claims {
	claims := catalog.NewClaims()
	for _, e := range entries {
		if e.rec != nil && e.rec.Phase == record.Ready {
			claims.Add(identityOf(e.at), e.recordPool, e.rec.Spec)
		}
	}
	return claims
}

// roomOf includes the state pool. With an error, it returns the pools that Ceph has figures for.
func roomOf(ctx context.Context, a *Admin, claims *catalog.Claims) ([]volume.PoolRoom, error) {
	home, err := a.Ceph.Cluster("")
	if err != nil {
		return nil, err
	}
	claims.Include(catalog.PoolName{Cluster: home.ID, Pool: a.Ceph.StatePool})
	ctx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	return claims.Room(ctx, a.Ceph)
}

func checkRoom(ctx context.Context, d *Doctor) error {
	entries, err := d.allVolumes(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, measureTime)
	defer cancel()
	rooms, err := roomOf(ctx, d.Admin, sumClaims(entries))
	if err != nil {
		d.report(Warning, "could not read how full every pool is: "+err.Error(), "")
	}
	for _, room := range rooms {
		d.add(judgeRoom(room)...)
	}
	return nil
}

func judgeRoom(room volume.PoolRoom) (findings []Finding) {
	fullness := fmt.Sprintf("pool %s is %d%% full, with %s free",
		room.Name, room.PercentFull(), volume.RoughSize(room.Available))
	if room.Filling() {
		findings = append(findings, finding(Warning, fullness+": once it is full, writes wait",
			`add disks or raise its quota, or delete volumes and snapshots; `+
				`"palisade status" shows what each volume uses`))
	}
	if room.Overcommitted() {
		findings = append(findings, finding(Warning,
			fmt.Sprintf("the volumes in pool %s add up to %s, and it can hold %s",
				room.Name, volume.RoughSize(room.Claimed), volume.RoughSize(room.Size())),
			"add disks before they fill up; a ResourceQuota on requests.storage limits what a namespace can claim"))
	}
	if len(findings) == 0 {
		return []Finding{finding(OK, fullness, "")}
	}
	return findings
}

// pools prints how full the pools are. It names their clusters only if there are several.
func (p *page) pools(rooms []volume.PoolRoom) {
	var rows [][]string
	for _, room := range rooms {
		name := room.Name
		if rooms[0].Cluster != rooms[len(rooms)-1].Cluster {
			name = room.Cluster + ":" + name
		}
		full, claimed := fmt.Sprint(room.PercentFull(), "%"), volume.RoughSize(room.Claimed)
		if room.Filling() {
			full += " (filling)"
		}
		if room.Overcommitted() {
			claimed += " (overcommitted)"
		}
		rows = append(rows,
			[]string{name, volume.RoughSize(room.Stored), volume.RoughSize(room.Available), full, claimed})
	}
	p.table([]string{"POOL", "STORED", "FREE", "FULL", "CLAIMED"}, rows)
}

func (v Volume) roughlyUsed() string {
	switch {
	case v.CephFS != nil && v.CephFS.View:
		return "view"
	case v.Used == nil:
		return "?"
	}
	return volume.RoughSize(*v.Used)
}
