package fencing

import (
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A holder is reported as silent after five missed heartbeats.
const reportSilenceAfter = 10 * time.Second

// Examinable is a volume, with what else in its cluster can stop its I/O.
type Examinable interface {
	Volume
	// CheckSpace gives ErrExhausted if a pool of the volume is full.
	CheckSpace() error
	// HostEntry returns the blocklist entry that covers every client of a host, or "".
	HostEntry(host string) (string, error)
}

// Examine returns what is wrong with a volume, as Ceph shows it. It changes nothing.
func (f *Fencer) Examine(v Examinable) (health volume.Health, err error) {
	_, err = Update(v, func(rec *record.Record) error {
		health = nil
		users, err := v.Users()
		usersKnown := err == nil
		switch {
		case errors.Is(err, volume.ErrNotFound):
			health = Removed(rec.Spec)
			return nil
		case rec.Spec.OnCephFS() && errors.Is(err, volume.ErrUnavailable):
			health.Add(volume.Inaccessible, volume.MDSUnavailable, err.Error())
		case err != nil:
			return err
		}
		clients, err := identify(v, rec, users)
		if err != nil {
			return err
		}
		for _, client := range clients {
			if rec.Judge(client, 0) == record.ThirdParty {
				health.Add(volume.Degraded, volume.ForeignClient, rec.InForeignUse(client.User).Error())
			}
		}
		if err := v.CheckSpace(); errors.Is(err, volume.ErrExhausted) {
			health.Add(volume.Degraded, volume.PoolFull, err.Error())
		} else if err != nil {
			return err
		}
		for _, holder := range rec.Holders {
			if err := f.examineHolder(v, holder, &health); err != nil {
				return err
			}
			if holder.State != record.Granted || holder.Client == nil || !usersKnown || holder.Watching(users) {
				continue
			}
			if err := f.examineLapsed(v, rec.Spec, holder, &health); err != nil {
				return err
			}
		}
		return nil
	})
	return health, err
}

func (f *Fencer) examineHolder(v Examinable, holder record.Holder, health *volume.Health) error {
	beat := f.heartbeatOf(holder.Node)
	who := fmt.Sprintf("node %q (%s)", holder.Node, holder.Describe(beat))
	switch holder.State {
	case record.Revoking:
		health.Add(volume.Inaccessible, volume.FenceUnconfirmed,
			fmt.Sprintf("the fence of %s is not confirmed yet: %s", who, holder.Reason))
	case record.Released:
		health.Add(volume.Degraded, volume.MappingFenced,
			fmt.Sprintf("%s was fenced and is not unpublished yet: %s", who, holder.Reason))
	case record.Granted:
		if beat.Silence >= min(reportSilenceAfter, f.TakeoverAfter) && beat.Silence > 0 {
			health.Add(volume.Degraded, volume.HolderSilent, who+" holds the volume and sends no heartbeat")
			if err := examineHost(v, holder, health); err != nil {
				return err
			}
		} else if f.Reported != nil {
			for _, condition := range f.Reported(holder.Node, holder.Handle) {
				health.Add(condition.Severity, condition.Reason,
					fmt.Sprintf("on node %q, %s", holder.Node, condition.Message))
			}
		}
	}
	return nil
}

// examineLapsed is for a holder whose client has no watch on the image, or no session with the MDS.
func (f *Fencer) examineLapsed(v Examinable, spec volume.Spec, holder record.Holder, health *volume.Health) error {
	beat := f.heartbeatOf(holder.Node)
	who := fmt.Sprintf("node %q (%s)", holder.Node, holder.Describe(beat))
	lapse := "no longer watches the image"
	if spec.OnCephFS() {
		lapse = "has no live session with the MDS"
	}
	status, err := v.BlocklistStatus(holder.Client.Address)
	switch {
	case err != nil:
		return err
	case status != record.Unlisted:
		health.Add(volume.Inaccessible, volume.MappingFenced,
			"Ceph has blocklisted the client of "+who+": restart its pod")
	case holder.Access.ReadOnly && !spec.OnCephFS(): // an image's readers keep no watch
	case beat.Known && beat.Age < reportSilenceAfter:
		health.Add(volume.Degraded, volume.HolderSilent, fmt.Sprintf(
			"node %q is alive, but its client %s %s: the mapping has died or hangs, so restart its pod",
			holder.Node, holder.Client.Address, lapse))
	default:
		health.Add(volume.Degraded, volume.HolderSilent, "the client of "+who+" "+lapse)
	}
	return nil
}

// Removed is the health of a volume whose image or subvolume is gone.
func Removed(spec volume.Spec) (health volume.Health) {
	kind := "image"
	if spec.OnCephFS() {
		kind = "subvolume"
	}
	health.Add(volume.DataLoss, volume.ImageMissing,
		fmt.Sprintf("%s %s was removed behind Palisade's back", kind, spec))
	return health
}

// examineHost looks for an entry that Palisade never makes, and that silences a whole node.
func examineHost(v Examinable, holder record.Holder, health *volume.Health) error {
	if holder.Client == nil {
		return nil
	}
	entry, err := v.HostEntry(holder.Client.Address.Host())
	if entry != "" {
		health.Add(volume.Inaccessible, volume.HostBlocklisted, fmt.Sprintf(
			"Ceph's blocklist has the entry %s, which is not Palisade's and covers all of node %q: "+
				"find out who fenced the node before you remove it", entry, holder.Node))
	}
	return err
}
