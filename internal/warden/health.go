package warden

import (
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/fence"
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
func (w *Warden) Examine(v Examinable) (health volume.Health, err error) {
	_, err = Update(v, func(record *fence.Record) error {
		health = nil
		users, err := v.Users()
		if errors.Is(err, volume.ErrNotFound) {
			health.Add(volume.DataLoss, volume.ImageMissing, fmt.Sprintf("image %s was removed behind Palisade's back", record.Spec))
			return nil
		}
		if err != nil {
			return err
		}
		strangers, err := identify(v, record, users)
		if err != nil {
			return err
		}
		for _, stranger := range strangers {
			if record.Judge(stranger, 0) == fence.Foreign {
				health.Add(volume.Degraded, volume.ForeignClient, record.InForeignUse(stranger.User).Error())
			}
		}
		if err := v.CheckSpace(); errors.Is(err, volume.ErrExhausted) {
			health.Add(volume.Degraded, volume.PoolFull, err.Error())
		} else if err != nil {
			return err
		}
		for _, holder := range record.Holders {
			if err := w.examineHolder(v, holder, users, &health); err != nil {
				return err
			}
		}
		return nil
	})
	return health, err
}

func (w *Warden) examineHolder(v Examinable, holder fence.Holder, users []fence.User, health *volume.Health) error {
	pulse := w.pulse(holder.Node)
	who := fmt.Sprintf("node %q (%s)", holder.Node, holder.Describe(pulse))
	switch holder.State {
	case fence.Revoking:
		health.Add(volume.Inaccessible, volume.FenceUnconfirmed, fmt.Sprintf("the fence of %s is not confirmed yet: %s", who, holder.Reason))
	case fence.Released:
		health.Add(volume.Degraded, volume.MappingFenced, fmt.Sprintf("%s was fenced and is not unpublished yet: %s", who, holder.Reason))
	case fence.Granted:
		if pulse.Silence >= min(reportSilenceAfter, w.TakeoverAfter) && pulse.Silence > 0 {
			health.Add(volume.Degraded, volume.HolderSilent, who+" holds the volume and sends no heartbeat")
			if err := examineHost(v, holder, health); err != nil {
				return err
			}
		} else if w.Reported != nil {
			for _, condition := range w.Reported(holder.Node, holder.Handle) {
				health.Add(condition.Severity, condition.Reason, fmt.Sprintf("on node %q, %s", holder.Node, condition.Message))
			}
		}
		if holder.Client == nil || holder.Watching(users) {
			return nil
		}
		listing, err := v.Listing(holder.Client.Address)
		switch {
		case err != nil:
			return err
		case listing != fence.Unlisted:
			health.Add(volume.Inaccessible, volume.MappingFenced, "Ceph has blocklisted the client of "+who+": restart its pod")
		case holder.Access.ReadOnly: // readers keep no watch
		case pulse.Known && pulse.Age < reportSilenceAfter:
			health.Add(volume.Degraded, volume.HolderSilent, fmt.Sprintf(
				"node %q is alive, but its client %s no longer watches the image: the mapping has died or hangs, so restart its pod",
				holder.Node, holder.Client.Address))
		default:
			health.Add(volume.Degraded, volume.HolderSilent, "the client of "+who+" no longer watches the image")
		}
	}
	return nil
}

// examineHost looks for an entry that Palisade never makes, and that silences a whole node.
func examineHost(v Examinable, holder fence.Holder, health *volume.Health) error {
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
