package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/state"
)

var errAfterFence = errors.New("a client wrote after its fence was confirmed")

// audit runs once the faults have stopped. It reads each volume through a new mount, checks all, and deletes them.
func (r *sharedRun) audit(t *testing.T) {
	if r.ctx.Err() != nil {
		return // pods may still be at work
	}
	r.fail(" audit", leaveOut(r.Env, false, "teardown"))
	sideBySide(r.shares, func(s *share) {
		s.unmountAll()
		s.fail(s.name, s.readAfresh())
		s.fail(s.name, errors.Join(s.checkPods(), s.checkFences(), s.checkFiles()))
		if s.unmountAll(); s.ctx.Err() != nil {
			return
		}
		rec, err := s.records.recordOf(s.imageID)
		if err == nil && (len(rec.Holders) > 0 || !rec.Settled()) {
			err = fmt.Errorf("%w: record %s", errLeak, rec.Stored())
		}
		s.fail(s.name, err)
		s.insist(s.name, "Delete", s.deleteCall)
	})
	r.fail(" audit", r.checkEntries())
	r.insist(" audit", "look for leaks", func(ctx context.Context) error {
		return errors.Join(r.findLeaks(ctx), r.findRecords())
	})
	r.insist(" audit", "look for sessions and processes", r.findClients)
	if left := r.Subvolumes(t); len(left) > 0 && r.ctx.Err() == nil {
		r.fail(" audit", fmt.Errorf("%w: subvolumes %v", errLeak, left))
	}
}

func (s *share) unmountAll() {
	for _, m := range s.mounts {
		s.unmount(m)
	}
}

func (s *share) readAfresh() error {
	m := s.mountOn(node1)
	if m == nil {
		return nil
	}
	p, err := s.takeTurn(m)
	if err != nil {
		return err
	}
	return errors.Join(p.readAll(false), p.closeAll())
}

// checkFences requires that no write which a client began after its fence was acknowledged, or was ever read.
func (s *share) checkFences() error {
	read := map[stamp]bool{}
	for _, p := range s.pods {
		for _, a := range p.accesses {
			read[a.value] = read[a.value] || !a.write
		}
	}
	for p, fenced := range s.fencedAt {
		for _, a := range p.accesses {
			if a.write && a.began > fenced && (a.acked || read[a.value]) {
				return fmt.Errorf("%w: %s, in slot %d", errAfterFence, a.value, a.slot)
			}
		}
	}
	return nil
}

// checkFiles requires each file that was fsynced, and none that came into being after its maker's fence.
func (s *share) checkFiles() error {
	reader := s.mounts[node2]
	if reader == nil {
		reader = s.mounts[node1]
	}
	if reader == nil {
		return nil // the run has already failed
	}
	listing, err := reader.node.Run(context.Background(), "find", reader.folder(), "-type", "f", "-printf", `%f %s\n`)
	if err != nil {
		return err
	}
	sizes := map[string]string{}
	for line := range strings.Lines(listing) {
		name, size, _ := strings.Cut(strings.TrimSpace(line), " ")
		sizes[name] = size
	}
	for _, file := range s.made {
		size, exists := sizes[file.name]
		fenced, wasFenced := s.fencedAt[file.by]
		switch late := file.missed || wasFenced && file.began > fenced; {
		case late && (exists || file.acked):
			return fmt.Errorf("%w: file %s", errAfterFence, file.name)
		case file.acked && size != fmt.Sprint(blockSize):
			return fmt.Errorf("%w: file %s has %q bytes", errLostWrite, file.name, size)
		}
	}
	return nil
}

// checkEntries requires a cause for each node's entry in the blocklist, and a row in the ledger unless Ceph made it.
func (r *sharedRun) checkEntries() error {
	ledger, ledgerErr := r.admin.table("palisade.fences")
	blocklist, err := r.admin.blocklist()
	err = errors.Join(err, ledgerErr)
	for address, expiry := range blocklist {
		i := slices.IndexFunc(r.bouts, func(b *bout) bool {
			return b.holder.address == address && (b.way != spared || b.evictedByCeph.Load())
		})
		switch noted := ledger[state.ClientKey("lab", address)] != nil; {
		case !onNode(address) && !lasts(expiry): // an MDS or a manager that was replaced
		case i < 0:
			err = errors.Join(err, fmt.Errorf("%w: client %s, until %s", errBystander, address, expiry))
		case !noted && (lasts(expiry) || !r.bouts[i].evictedByCeph.Load()):
			err = errors.Join(err, fmt.Errorf("%w: blocklist entry %s, which the ledger lacks", errLeak, address))
		}
	}
	return err
}

// findRecords looks for records and table rows beside the filesystem's metadata.
func (r *sharedRun) findRecords() error {
	objects, err := r.records.objects()
	for _, object := range objects {
		rows, tableErr := r.records.table(object)
		if err = errors.Join(err, tableErr); len(rows) > 0 || strings.HasPrefix(object, "palisade.volume.") {
			err = errors.Join(err, fmt.Errorf("%w: object %s with %d keys", errLeak, object, len(rows)))
		}
	}
	return err
}

// findClients looks for the nodes' sessions with the MDS, and for the kernel's clients that have no mount.
func (r *sharedRun) findClients(ctx context.Context) error {
	listing, err := r.Output(ctx, "ceph", "tell", "mds."+lab.Filesystem+":0", "session", "ls", "--format=json")
	var sessions []struct{ Inst string }
	if err == nil {
		err = json.Unmarshal([]byte(listing), &sessions)
	}
	for _, session := range sessions {
		_, text, _ := strings.Cut(session.Inst, " ")
		if address, parseErr := entity.ParseAddress(text); parseErr != nil || onNode(address) {
			err = errors.Join(err, fmt.Errorf("%w: the session of %s", errLeak, session.Inst))
		}
	}
	for _, node := range r.NodeNames() {
		const list = `for found in $(grep -lsx ceph-fuse /proc/[0-9]*/comm); do
				[ "${found%comm}ns/net" -ef /proc/self/ns/net ] && echo "$found"
			done
			[ "$1" = false ] || ls /sys/kernel/debug/ceph 2>/dev/null; true`
		found, runErr := r.Node(node).Run(ctx, "sh", "-c", list, "sh", fmt.Sprint(r.Lab.Options.Guests))
		if err = errors.Join(err, runErr); found != "" {
			err = errors.Join(err, fmt.Errorf("%w: on %s, clients %q", errLeak, node, found))
		}
	}
	return err
}
