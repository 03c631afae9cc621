package schedule

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// ClaimLabel marks a scheduled snapshot, and holds its claim's UID. Without it, a snapshot is never pruned.
const ClaimLabel = "palisade.rbd.csi/scheduled-for"

const turnLayout = "20060102-150405"

// member is a snapshot that a claim's schedule has made.
type member struct {
	kube.Snapshot
	turn time.Time
}

// pending reports whether the driver has yet to take the snapshot. One that was taken can become unready again.
func (m member) pending() bool { return !m.Status.Ready && m.Status.Taken == nil }

func (m member) failed() bool { return m.pending() && m.Status.Error.Message != "" }

func (m member) notReady() error {
	return fmt.Errorf("snapshot %s is not ready: %s", m.Name, m.Status.Error.Message)
}

// problemAt returns what to report of a snapshot that is not ready at that age, or nil.
func (m member) problemAt(age time.Duration) error {
	switch {
	case m.Status.Error.Message != "" && age > errorAfter:
		return m.notReady()
	case m.pending() && age > slowAfter:
		return fmt.Errorf("snapshot %s has not been taken, and the next ones wait for it: "+
			"check that the cluster's snapshot controller runs", m.Name)
	}
	return nil
}

// series is the members of one claim's schedule that are not being deleted, the newest first.
type series []member

// nameParts returns what goes before and after the turn in a snapshot's name.
// The UID tells a claim from an earlier one of the same name.
func nameParts(claim *corev1.PersistentVolumeClaim) (prefix, suffix string) {
	return strings.TrimRight(fmt.Sprintf("%.200s", claim.Name), ".-") + "-", fmt.Sprintf("-%.5s", claim.UID)
}

func snapshotFor(claim *corev1.PersistentVolumeClaim, turn time.Time, class string) (snapshot kube.Snapshot) {
	prefix, suffix := nameParts(claim)
	snapshot.Namespace, snapshot.Name = claim.Namespace, prefix+turn.UTC().Format(turnLayout)+suffix
	// It has no owner reference: a snapshot is needed most once its claim has been deleted.
	snapshot.Labels = map[string]string{ClaimLabel: string(claim.UID)}
	snapshot.Spec.Source.Claim, snapshot.Spec.Class = claim.Name, class
	return snapshot
}

// seriesOf picks the schedule's own snapshots. The label alone is not enough, as a copy of a manifest has it too.
// A turn in the future is from a wrong clock. Its snapshot is left alone, and must not push out the newer ones.
func seriesOf(claim *corev1.PersistentVolumeClaim, snapshots []kube.Snapshot, now time.Time) (own series) {
	prefix, suffix := nameParts(claim)
	for _, snapshot := range snapshots {
		turn, err := time.Parse(turnLayout, strings.TrimSuffix(strings.TrimPrefix(snapshot.Name, prefix), suffix))
		isOurs := err == nil && snapshot.Name == snapshotFor(claim, turn, "").Name &&
			snapshot.Labels[ClaimLabel] == string(claim.UID) && snapshot.Spec.Source.Claim == claim.Name
		if isOurs && snapshot.DeletionTimestamp == nil && !turn.After(now) {
			own = append(own, member{snapshot, turn})
		}
	}
	slices.SortFunc(own, func(a, b member) int { return b.turn.Compare(a.turn) })
	return own
}

// surplus returns the members to delete: all that are older than the newest keep which are ready, and each failed one
// that has a successor. So a schedule that fails loses none of its good snapshots, and piles up no bad ones.
func (s series) surplus(keep int) (surplus series) {
	ready := 0
	for i, m := range s {
		if ready >= keep || (i > 0 && m.failed()) {
			surplus = append(surplus, m)
		}
		if m.Status.Ready {
			ready++
		}
	}
	return surplus
}
