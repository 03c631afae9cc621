package admin

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/volume"
)

// daemonPatience bounds the wait for an MDS or a manager that hangs, and that the monitors still count as up.
const daemonPatience = 6 * time.Second

// daemons is what a filesystem's MDS and the manager answered. A command asks once, and not for each volume.
type daemons struct {
	sessions []cephfs.Session
	// mds and manager say why that one cannot be asked.
	mds, manager error
}

// askDaemons fills in the daemons of each CephFS volume whose record can be read.
func (a *Admin) askDaemons(ctx context.Context, entries []entry) {
	answers := map[volume.Place]*daemons{}
	var asking sync.WaitGroup
	for i, e := range entries {
		if e.rec == nil || !e.at.OnCephFS() {
			continue
		}
		place := identityOf(e.at).Place
		if answers[place] == nil {
			answer := &daemons{}
			answers[place] = answer
			asking.Go(func() { answer.sessions, answer.mds = a.askMDS(ctx, nil, place) })
			asking.Go(func() { answer.manager = a.askManager(ctx, nil, place) })
		}
		entries[i].daemons = answers[place]
	}
	asking.Wait()
}

// withDaemons is askDaemons for one volume.
func (a *Admin) withDaemons(ctx context.Context, e entry) entry {
	one := []entry{e}
	a.askDaemons(ctx, one)
	return one[0]
}

// askMDS lists the sessions of the filesystem whose records are in that place. Nil secrets mean the command's own key.
func (a *Admin) askMDS(ctx context.Context, secrets ceph.Secrets, records volume.Place) ([]cephfs.Session, error) {
	return askDaemon(ctx, a, secrets, records, "mds", cephfs.Sessions)
}

// askManager returns why the manager does not serve the subvolumes of that filesystem, or nil.
func (a *Admin) askManager(ctx context.Context, secrets ceph.Secrets, records volume.Place) error {
	_, err := askDaemon(ctx, a, secrets, records, "mgr", func(pool *ceph.Pool) (none struct{}, _ error) {
		manager, err := managerOn(pool)
		if err != nil {
			return none, err
		}
		return none, manager.Probe()
	})
	return err
}

func managerOn(records *ceph.Pool) (cephfs.Manager, error) {
	fs, err := cephfs.On(records)
	if err != nil {
		return cephfs.Manager{}, err
	}
	return fs.Manager()
}

func askDaemon[T any](
	ctx context.Context, a *Admin, secrets ceph.Secrets, records volume.Place, service string,
	question func(*ceph.Pool) (T, error),
) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, min(a.Timeout, daemonPatience))
	defer cancel()
	answer, err := ceph.Run(ctx, a.Ceph, secrets, func(s *ceph.Session) (none T, _ error) {
		pool, err := s.Pool(records)
		if err != nil {
			return none, err
		}
		return question(pool)
	})
	if err != nil && ctx.Err() != nil {
		err = volume.ErrUnavailable.Errorf(`%w: see "ceph status", and check that the key has %s caps`, err, service)
	}
	return answer, err
}

// problems says what a report on the filesystem's volumes has to leave out. It is empty for a block volume.
func (d *daemons) problems(filesystem string) (problems []string) {
	if d == nil {
		return nil
	}
	if d.mds != nil {
		problems = append(problems, fmt.Sprintf("the sessions of filesystem %s are unknown: %v", filesystem, d.mds))
	}
	if d.manager != nil {
		problems = append(problems,
			fmt.Sprintf("the subvolumes of filesystem %s are not checked or measured: %v", filesystem, d.manager))
	}
	return problems
}
