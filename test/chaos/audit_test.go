package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/test/harness"
)

func (r *run) eachTenant(do func(*tenant)) { sideBySide(r.tenants, do) }

func sideBySide[T any](all []T, do func(T)) {
	var group sync.WaitGroup
	for _, each := range all {
		group.Go(func() { do(each) })
	}
	group.Wait()
}

// lasts reports whether a blocklist entry with that expiry is the driver's. Ceph's own last for an hour.
func lasts(expiry string) bool {
	year, _ := strconv.Atoi(strings.Split(expiry, "-")[0])
	return year > time.Now().Year()+1
}

// onNode is false for the address of a controller or of a Ceph daemon.
func onNode(address entity.Address) bool { return strings.HasPrefix(address.Host(), "10.0.0.10") }

// copies lists the volumes that were restored from snapshots.
func (r *run) copies() (all []*tenant) {
	for _, t := range r.tenants {
		all = append(all, t.copies...)
	}
	return all
}

// audit runs once the faults have stopped. It reads each volume a last time, checks all, and deletes the volumes.
func (r *run) audit() {
	r.eachTenant(func(t *tenant) {
		if t.attempt != nil {
			t.insist(t.name, "snapshot", t.takeSnapshot)
		}
		t.awaitPods()
		t.visit()
		t.fail(t.name, t.checkPods())
	})
	r.readers.Wait()
	r.eachTenant(func(t *tenant) {
		t.fail(t.name, t.checkSnapshots())
		t.fail(t.name, t.fsck())
		t.retire()
	})
	if r.insist(" audit", "look for leaks", r.findDriversLeaks()) {
		r.fail(" audit", r.checkBlocklist())
	}
}

func (t *tenant) awaitPods() {
	for _, p := range t.pods {
		select {
		case <-p.gone.done:
		case <-time.After(stuckAfter):
			t.fail(p.lane(), fmt.Errorf("%w: the I/O of pod %d hangs", errStuck, p.number))
			<-p.gone.done
		}
	}
}

// visit runs a pod until it has read every slot and written one, or has failed.
func (t *tenant) visit() *pod {
	node := t.freeNode()
	t.publish(node)
	p := t.newPod(node)
	go p.live()
	if !t.await(p.settled.done, stuckAfter) && t.ctx.Err() == nil {
		t.fail(p.lane(), fmt.Errorf("%w: the volume cannot be had again", errStuck))
	}
	p.stopped.fire()
	t.awaitPods()
	t.unpublish(node)
	return p
}

func (t *tenant) checkPods() error {
	var history [][]access
	for _, p := range t.pods {
		history = append(history, p.accesses)
	}
	return checkHistory(history)
}

func (t *tenant) checkSnapshots() (err error) {
	var history []access
	for _, p := range t.pods {
		history = append(history, p.accesses...)
	}
	for _, s := range t.snapshots {
		if len(s.reads) == slots { // it has fewer only if the run has already failed
			err = errors.Join(err, s.check(history))
		}
	}
	return err
}

// fsck checks the filesystem without changing it, through a block publish.
func (t *tenant) fsck() error {
	command := map[string][]string{volume.Ext4: {"e2fsck", "-f", "-n"}, volume.XFS: {"xfs_repair", "-n", "-f"}}[t.capability.GetMount().GetFsType()]
	if command == nil {
		return nil
	}
	t.capability = harness.Block(harness.RWO)
	p := t.newPod(t.freeNode())
	t.publish(p.node.Name)
	if !t.insist(p.lane(), "NodeStage and NodePublish", p.stage) {
		return nil
	}
	output, err := p.node.Run(t.ctx, append(command, p.targetPath())...)
	p.detach()
	t.unpublish(p.node.Name)
	if p.ended = time.Now(); err != nil {
		return fmt.Errorf("the filesystem is damaged: %w\n%s", err, output)
	}
	return nil
}

// retire deletes the volume, which by then must have no holder and no lock.
func (t *tenant) retire() {
	t.insist(t.name, "look for holders and locks", func(context.Context) error {
		rec, err := t.admin.recordOf(t.imageID)
		lock, lockErr := t.admin.io.ListLockers("rbd_header."+t.imageID, "rbd_lock")
		if err = errors.Join(err, lockErr); err == nil && (len(lock.Addrs) > 0 || len(rec.Holders) > 0 || !rec.Settled()) {
			return fmt.Errorf("%w: lockers %v, record %s", errLeak, lock.Addrs, rec.Stored())
		}
		return err
	})
	t.insist(t.name, "Delete", t.deleteCall)
}

func (t *tenant) deleteCall(ctx context.Context) error {
	_, err := t.anyController(t.random).DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: t.id})
	return err
}

// findDriversLeaks returns a findLeaks that, once it has failed for a while, also clears what Ceph itself leaves.
func (r *run) findDriversLeaks() func(context.Context) error {
	started := time.Now()
	return func(ctx context.Context) error {
		err := r.findLeaks(ctx)
		if err != nil && time.Since(started) > stuckAfter/8 {
			err = errors.Join(err, r.ClearCephsLeftovers(r.admin.conn))
		}
		return err
	}
}

// findLeaks looks for images, records, table rows, mounts, devices, mappers and node state.
func (r *run) findLeaks(ctx context.Context) error {
	objects, err := r.admin.objects()
	var leaks []string
	for _, object := range objects {
		if slices.Contains([]string{"palisade.nodes", "palisade.fences", "palisade.controllers", "rbd_info"}, object) ||
			slices.Contains(r.NodeNames(), strings.TrimPrefix(object, "palisade.node.")) {
			continue
		}
		rows, tableErr := r.admin.table(object)
		isIndex := object == "rbd_directory" || object == "rbd_trash" || strings.HasPrefix(object, "palisade.") && strings.Count(object, ".") == 1
		if err = errors.Join(err, tableErr); !isIndex || len(rows) > 0 {
			leaks = append(leaks, fmt.Sprintf("object %s with %d keys", object, len(rows)))
		}
	}
	for _, name := range r.NodeNames() {
		node := r.Node(name)
		const list = `cat /proc/mounts /sys/block/loop*/loop/backing_file 2>/dev/null | grep -F -e "$1/" -e "$2/"
			grep -H ",key=palisade-" /sys/bus/rbd/devices/*/config_info 2>/dev/null
			find "$1" -name '*.json' -o -name 'palisade-*'`
		found, runErr := node.Run(ctx, "sh", "-c", list, "sh", node.StateDir, node.Scratch)
		mappers, mappersErr := node.Mappers(ctx)
		if err = errors.Join(err, runErr, mappersErr); found != "" || len(mappers) > 0 {
			leaks = append(leaks, fmt.Sprintf("on %s, %d mappers and %q", name, len(mappers), found))
		}
	}
	if len(leaks) > 0 {
		return fmt.Errorf("%w: %s", errLeak, strings.Join(leaks, "; "))
	}
	return err
}

// checkBlocklist requires an entry that lasts for each pod that was forced out, and a cause for every entry.
func (r *run) checkBlocklist() error {
	ledger, ledgerErr := r.admin.table("palisade.fences")
	blocklist, err := r.admin.blocklist()
	if err = errors.Join(err, ledgerErr); err != nil {
		return err
	}
	var errs []error
	pods, unknownClients := map[entity.Address]*pod{}, map[string]int{}
	for _, t := range slices.Concat(r.tenants, r.copies()) {
		for _, p := range t.pods {
			pods[p.address] = p
			// A staging that failed, or that was fenced at once, had a client whose address the pod never learnt.
			if unknownClients[t.id] += p.failedStages; p.address == "" {
				unknownClients[t.id]++
			}
			if p.forced && !p.excused(p.ended) && !lasts(blocklist[p.address]) {
				errs = append(errs, fmt.Errorf("%w: %s, client %s", errUnfenced, p.lane(), p.address))
			}
		}
	}
	for address := range blocklist {
		var entry state.Fence
		switch p, row := pods[address], ledger[state.ClientKey("lab", address)]; {
		case !onNode(address): // a controller or a Ceph daemon that died with a lock
		case p != nil:
			// A fault anywhere can keep a clean close out of the record.
			if !p.doomed.isFired() && !p.anyFault(p.began, p.ended, func(*fault) bool { return true }) {
				errs = append(errs, fmt.Errorf("%w: %s, client %s", errBystander, p.lane(), address))
			}
		case json.Unmarshal(row, &entry) != nil || unknownClients[entry.VolumeID] == 0:
			errs = append(errs, fmt.Errorf("%w: blocklist entry %s, with ledger entry %q", errLeak, address, row))
		default:
			unknownClients[entry.VolumeID]--
		}
	}
	return errors.Join(errs...)
}
