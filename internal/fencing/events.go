package fencing

import (
	"log/slog"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// EventKind says what happened.
type EventKind string

// The kinds of event.
const (
	Refused EventKind = "refused"
	Fenced  EventKind = "fenced"
)

// Event is a refusal or a confirmed fence.
type Event struct {
	Kind   EventKind
	Volume volume.Spec
	// Node and Client are the holder that stands in the way, or that was fenced. Either may be empty.
	Node   string
	Client entity.Address
	// Asker is the node that was refused. It is empty for a refused delete.
	Asker string
	// Message is the refusal, or the reason for the fence.
	Message string
	// Took is how long the fence took.
	Took time.Duration
}

func (f *Fencer) report(event Event) {
	if event.Kind == Fenced {
		slog.Warn("fenced", "client", event.Client, "node", event.Node, "volume", event.Volume.ImagePath(),
			"reason", event.Message, "took", event.Took.Round(time.Millisecond))
	}
	for _, observe := range f.Observers {
		observe(event)
	}
}

// Refuse reports and returns the refusal that names a holder.
func (f *Fencer) Refuse(rec *record.Record, holder record.Holder, asker string) error {
	err := rec.InUse(holder, f.heartbeatOf(holder.Node))
	event := Event{Kind: Refused, Volume: rec.Spec, Node: holder.Node, Asker: asker, Message: err.Error()}
	if holder.Client != nil {
		event.Client = holder.Client.Address
	}
	f.report(event)
	return err
}

func (f *Fencer) refuseForeign(rec *record.Record, user entity.User, asker string) error {
	err := rec.InForeignUse(user)
	f.report(Event{Kind: Refused, Volume: rec.Spec, Client: user.Address, Asker: asker, Message: err.Error()})
	return err
}
