package schedule

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/kube"
)

// run is one look at one claim's schedule.
type run struct {
	*Controller
	*progress
	claim *corev1.PersistentVolumeClaim
	index index
	now   time.Time
}

// advance calls the API server only if the claim has something to do.
func (r run) advance(ctx context.Context, wanted settings) {
	if r.since.After(r.now) { // the clock has been set back
		r.since, r.lookAt, r.notBefore = r.now, r.now, time.Time{}
	}
	if wanted == r.settings && !r.hasWork() {
		return
	}
	var err error
	r.settings = wanted
	r.policy, err = wanted.parse()
	if err != nil {
		r.fail("BadAnnotation", fmt.Errorf("no snapshot is made or pruned, as %w", err))
		return
	}
	ctx, cancel := context.WithTimeout(ctx, callsTimeout)
	defer cancel()
	if err := r.reconcile(ctx); err != nil {
		r.fail("SnapshotScheduleFailed", err)
	}
}

func (r run) hasWork() bool {
	if !r.lookAt.IsZero() && !r.now.Before(r.lookAt) {
		return true
	}
	return r.policy.turns.Schedule != nil && !r.now.Before(r.notBefore) && r.policy.turns.due(r.since, r.now)
}

func (r run) fail(reason string, err error) {
	if !r.failing {
		r.Log.Warn("a snapshot schedule fails", "claim", r.claim.Namespace+"/"+r.claim.Name, "error", err)
	}
	r.failing, r.lookAt = true, r.now.Add(retryInterval)
	r.Record(kube.Event{About: kube.Refer(r.claim), Warning: true, Reason: reason, Message: err.Error()})
}

// reconcile prunes the claim's snapshots, and makes the one that is due.
func (r run) reconcile(ctx context.Context) error {
	r.lookAt, r.notBefore = time.Time{}, r.now.Add(retryInterval)
	snapshots, err := r.Snapshots.ListSnapshots(ctx, r.claim.Namespace, ClaimLabel+"="+string(r.claim.UID))
	if err != nil {
		return explain("list the claim's snapshots", err)
	}
	own := seriesOf(r.claim, snapshots, r.now)
	if r.claim.DeletionTimestamp != nil {
		// Kubernetes keeps a claim for as long as a snapshot of it is not ready.
		r.lookAt, r.failing = r.notBefore, false
		mayBeTaken := func(m member) bool { return !m.failed() || r.now.Sub(m.CreationTimestamp.Time) <= errorAfter }
		return r.prune(ctx, slices.DeleteFunc(own, mayBeTaken))
	}
	r.resume(own)
	// A failure to prune must not stop new snapshots.
	pruneErr := r.prune(ctx, own.surplus(r.policy.keep))
	due := r.policy.turns.due(r.since, r.now)
	if !due {
		r.notBefore = time.Time{}
	}
	var problem error
	recovered := false
	switch {
	case len(own) == 0 || own[0].Status.Ready:
		recovered = true
	case due && own[0].failed():
		problem = own[0].notReady()
	default:
		age := r.now.Sub(own[0].CreationTimestamp.Time)
		r.lookAt, problem = r.now.Add(min(age/4, retryInterval)), own[0].problemAt(age)
		// Snapshots that queue up behind a slow one would all be taken at the same moment.
		due = due && !own[0].pending()
	}
	err = errors.Join(pruneErr, problem)
	if due {
		err = errors.Join(err, r.create(ctx))
	}
	if recovered && err == nil {
		r.failing = false
	}
	return err
}

// resume goes on from the newest snapshot. At the first look that can be long ago, as after an outage of every
// controller, and the last turn since then is made up for.
func (r run) resume(own series) {
	if len(own) > 0 && (!r.listed || own[0].turn.After(r.since)) {
		r.since = own[0].turn
	}
	r.listed = true
}

func (r run) create(ctx context.Context) error {
	turn := r.policy.turns.latest(r.since, r.now)
	snapshot := snapshotFor(r.claim, turn, r.policy.class)
	switch err := r.Snapshots.CreateSnapshot(ctx, snapshot); {
	case err == nil:
		r.report("SnapshotScheduled", "made", snapshot)
	case !apierrors.IsAlreadyExists(err):
		return explain("make snapshot "+snapshot.Name, err)
	}
	r.since, r.lookAt, r.notBefore = turn, r.now, time.Time{}
	return nil
}

func (r run) prune(ctx context.Context, unwanted series) error {
	for _, m := range unwanted {
		// A snapshot that is being deleted cannot be restored, and that claim would wait for good.
		if r.index.restoring[types.NamespacedName{Namespace: m.Namespace, Name: m.Name}] {
			r.lookAt = r.now.Add(retryInterval)
			continue
		}
		switch err := r.Snapshots.DeleteSnapshot(ctx, m.Snapshot); {
		case err == nil:
			r.report("SnapshotPruned", "deleted", m.Snapshot)
		case apierrors.IsConflict(err), apierrors.IsNotFound(err): // another replica was first, or the user changed it
			r.lookAt = r.now
		default:
			return explain("delete snapshot "+m.Name, err)
		}
	}
	return nil
}

// report keeps one Event for each reason, however many turns there are.
func (r run) report(reason, verb string, snapshot kube.Snapshot) {
	r.Log.Info("a schedule "+verb+" a snapshot", "snapshot", snapshot.Namespace+"/"+snapshot.Name)
	r.Record(kube.Event{
		About: kube.Refer(r.claim), Reason: reason, Subject: reason, Message: verb + " snapshot " + snapshot.Name,
	})
}

// explain adds the way out to the two errors that an installation without schedules gives.
func explain(doing string, err error) error {
	switch {
	case apierrors.IsNotFound(err):
		err = errors.New(`the cluster has no snapshot CRDs: install them and their controller, then run "helm upgrade"`)
	case apierrors.IsForbidden(err):
		err = fmt.Errorf("%w (the chart allows this while snapshots.enabled and snapshots.schedules are on)", err)
	}
	return fmt.Errorf("could not %s: %w", doing, err)
}
