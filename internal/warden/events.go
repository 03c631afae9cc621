package warden

import (
	"log/slog"
	"time"

	"github.com/palisade-csi/palisade/internal/fence"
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
	Client fence.Address
	// Asker is the node that was refused. It is empty for a refused delete.
	Asker string
	// Message is the refusal, or the reason for the fence.
	Message string
	// Took is how long the fence took.
	Took time.Duration
}

func (w *Warden) report(event Event) {
	if event.Kind == Fenced {
		slog.Warn("fenced", "client", event.Client, "node", event.Node, "volume", event.Volume.String(),
			"reason", event.Message, "took", event.Took.Round(time.Millisecond))
	}
	for _, observe := range w.Observers {
		observe(event)
	}
}

// Refuse reports and returns the refusal that names a holder.
func (w *Warden) Refuse(record *fence.Record, holder fence.Holder, asker string) error {
	err := record.InUse(holder, w.pulse(holder.Node))
	event := Event{Kind: Refused, Volume: record.Spec, Node: holder.Node, Asker: asker, Message: err.Error()}
	if holder.Client != nil {
		event.Client = holder.Client.Address
	}
	w.report(event)
	return err
}

func (w *Warden) refuseForeign(record *fence.Record, user fence.User, asker string) error {
	err := record.InForeignUse(user)
	w.report(Event{Kind: Refused, Volume: record.Spec, Client: user.Address, Asker: asker, Message: err.Error()})
	return err
}
