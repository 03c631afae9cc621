package record_test

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Each line of a script is a step, then after "=>" the record that it leaves, or after "!!" a part of its error.
// Nodes are letters and clients are numbers. "a:2 granted 7" is node a, at epoch 2, with client 7.
var rules = map[string]string{
	"a volume has one holder at a time": `
		grant a     => a:1 granted
		grant b     !! still has a holder
		revoke 1    =>
		grant b     => b:2 granted`,
	"a client must be fenced before its holder goes": `
		grant a
		ticket a
		register 7  => a:1 granted 7
		revoke 1    => a:1 revoking 7
		grant b     !! unconfirmed fence
		delete      !! unconfirmed fence
		confirm 8   => a:1 revoking 7
		confirm 7   =>`,
	"a clean close needs no fence": `
		grant a
		ticket a
		register 7
		deregister 7 => a:1 granted
		revoke 1     =>`,
	"revoking freezes the client": `
		grant a
		ticket a
		register 7
		revoke 1
		deregister 7 => a:1 revoking 7
		register 8   !! is not published
		ticket a     !! was taken from node "a"`,
	"a ticket ends with its grant, even if the node has another": `
		grant a
		ticket a
		revoke 1
		grant a      => a:2 granted
		register 7   !! is not published`,
	"a late revocation leaves the next grant alone": `
		grant a
		revoke 1
		grant a
		revoke 1     => a:2 granted
		release 1    => a:2 granted`,
	"a holder has one client": `
		grant a
		ticket a
		register 7
		register 7   => a:1 granted 7
		register 8   !! another attempt`,
	"staging again fences the earlier client, and voids earlier tickets": `
		grant a
		ticket a
		register 7
		retire a     => a:1 granted, stray 7
		register 8   !! another attempt
		revoke 1     => a:1 revoking, stray 7
		confirm 7    =>`,
	"a reboot needs no fence, but another machine does": `
		grant a
		ticket a
		register 7
		retire a rebooted  => a:1 granted, departed 7
		ticket a
		register 8
		retire a elsewhere => a:1 granted, stray 8, departed 7`,
	"a released node is refused until it is unpublished": `
		grant a
		ticket a
		register 7
		release 1    => a:1 revoking 7
		grant b      !! unconfirmed fence
		confirm 7    => a:1 released
		grant a      !! was taken from node "a"
		grant b      => a:1 released, b:2 granted
		revoke 1     => b:2 granted`,
	"a released node gets the volume anew only while nobody else has it": `
		grant a
		regrant 1    => a:1 granted
		release 1    => a:1 released
		grant b
		regrant 1    !! still has a holder
		revoke 2     => a:1 released
		regrant 1    => a:3 granted
		release 3
		regrant 1    => a:3 released`,
	"an unpublish overrides a release under way": `
		grant a
		ticket a
		register 7
		release 1
		revoke 1
		confirm 7    =>`,
	"nothing is confirmed or granted during a repair": `
		grant a
		ticket a
		register 7
		revoke 1
		repair
		confirm 7    => a:1 revoking 7, repair
		grant b      !! unconfirmed fence`,
	"readers share, but not with a writer": `
		grant a reader
		grant b reader => a:1 granted, b:2 granted
		grant c        !! still has a holder
		grant a        !! already published`,
	"many writers need a volume made for them": `
		grant a shared !! was not created as ReadWriteMany`,
	"only the registered client formats, and never twice": `
		grant a
		ticket a
		advance 7 formatting !! was taken from this node
		register 7
		advance 7 formatting
		advance 7 used
		advance 7 formatting !! never formatted`,
	"a replayer writes only once it is alone": `
		grant a reader
		grant b reader
		map a
		register 7
		map b
		register 8
		replay 7
		replay 8      !! node "a" is doing that
		deregister 7
		map a replay  !! still being used by node "b"
		deregister 8
		map b         !! node "a" is doing that
		map a replay
		register 9
		deregister 9
		replayed 1
		map b`,
	"a reader that was mapping when a replay began starts again": `
		grant a reader
		grant b reader
		map a
		register 7
		map b
		replay 7
		register 8    !! changed while node "b" mapped it`,
	"a replayer's client never outlasts its replay": `
		grant a reader
		map a
		register 7
		replay 7
		deregister 7
		map a replay
		register 8
		replayed 1    => a:1 granted, stray 8`,
	"a late writable mapping is not registered after its replay": `
		grant a reader
		map a
		register 7
		replay 7
		deregister 7
		map a replay
		replayed 1
		register 8    !! try again`,
	"a deleted volume is granted to nobody": `
		grant a
		delete       !! still has a holder
		revoke 1
		delete
		grant a      !! has been deleted`,
	"a node keeps one intent": `
		grant a
		ticket a
		intend       => a:1 granted, intent a:1
		revoke 1     => intent a:1
		grant a
		ticket a
		intend       => a:2 granted, intent a:2
		register 7   => a:2 granted 7`,
}

func TestRules(t *testing.T) {
	for name, script := range rules {
		t.Run(name, func(t *testing.T) {
			s := newStory(t)
			for line := range strings.Lines(strings.TrimSpace(script)) {
				step, refusal, refused := strings.Cut(strings.TrimSpace(line), "!! ")
				step, want, checked := strings.Cut(step, "=>")
				switch err := s.do(step); {
				case refused && (err == nil || !strings.Contains(err.Error(), refusal)):
					t.Fatalf("%s: got %v, want an error with %q", step, err, refusal)
				case !refused && err != nil:
					t.Fatalf("%s: %v", step, err)
				case checked && summary(s.load()) != strings.TrimSpace(want):
					t.Fatalf("%s: got %q, want %q", step, summary(s.load()), strings.TrimSpace(want))
				}
			}
		})
	}
}

var (
	now      = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	thisBoot = record.Boot{ID: "1", Machine: "m", Host: "10.0.0.1"}
	boots    = map[string]record.Boot{
		"": thisBoot, "rebooted": {ID: "2", Machine: "m", Host: "10.0.0.1"}, "elsewhere": {ID: "2", Machine: "n", Host: "10.0.0.1"},
	}
	accesses = map[string]volume.Access{
		"": {Mode: volume.SingleNodeWriter}, "reader": {Mode: volume.MultiNodeReader, ReadOnly: true}, "shared": {Mode: volume.MultiNodeWriter, Block: true},
	}
)

const addressPrefix = "10.0.0.1:0/"

// story is a stored record, and the last ticket that was drawn.
type story struct {
	t      *testing.T
	stored string
	ticket record.Ticket
}

func newStory(t *testing.T, steps ...string) *story {
	s := &story{t: t}
	s.save(record.New(volume.Spec{Pool: "rbd", Image: "pvc"}, volume.Blank, "0"))
	for _, step := range steps {
		if err := s.do(step); err != nil {
			t.Fatalf("%s: %v", step, err)
		}
	}
	return s
}

func (s *story) load() *record.Record {
	rec, err := record.Decode(s.stored)
	if err != nil {
		s.t.Fatal(err)
	}
	return rec
}

func (s *story) save(rec *record.Record) {
	var err error
	if s.stored, err = rec.Encode(); err != nil {
		s.t.Fatal(err)
	}
}

func (s *story) do(step string) error {
	rec, words := s.load(), append(strings.Fields(step), "", "")
	err := s.change(rec, words[0], words[1], words[2])
	if err == nil {
		s.save(rec)
	}
	return err
}

func (s *story) change(r *record.Record, verb, object, how string) error {
	address := entity.Address(addressPrefix + object)
	epoch, _ := strconv.ParseUint(object, 10, 64)
	switch verb {
	case "grant":
		request := record.Request{Node: object, Access: accesses[how]}
		held, err := r.Held(request)
		if held == nil && err == nil {
			_, err = r.Grant(request, now)
		}
		return err
	case "ticket", "retire":
		holder, err := r.GrantOf(object, "")
		if err == nil && verb == "ticket" {
			s.ticket = holder.Ticket()
		} else if err == nil && holder.Client != nil {
			r.Retire(holder, boots[how], now)
		}
		return err
	case "map":
		holder := r.Holder(object, "")
		err := r.ClearToMap(holder, how == "replay")
		s.ticket = holder.Ticket()
		return err
	case "replay":
		return r.BeginReplay(address)
	case "replayed":
		r.EndReplay(epoch, now)
	case "intend":
		r.Intend(s.ticket, thisBoot.Host)
	case "register":
		return r.Register(s.ticket, record.Client{Address: address, Boot: thisBoot})
	case "deregister":
		r.Deregister(address, now)
	case "advance":
		return r.Advance(address, volume.Content(how))
	case "revoke":
		r.Revoke([]uint64{epoch}, "unpublished")
	case "release":
		r.Release([]uint64{epoch}, "released")
	case "regrant":
		return r.Regrant(epoch, time.Time{})
	case "confirm":
		r.Confirm([]entity.Address{address})
	case "repair":
		r.BeginRepair()
	case "repaired":
		r.Repair = ""
	case "delete":
		return r.Delete(now)
	default:
		return errors.New("no such step")
	}
	return nil
}

func summary(r *record.Record) string {
	var parts []string
	for _, holder := range r.Holders {
		part := fmt.Sprintf("%s:%d %s", holder.Node, holder.Epoch, holder.State)
		if holder.Client != nil {
			part += " " + string(holder.Client.Address)
		}
		parts = append(parts, part)
	}
	for _, stray := range r.PendingFences {
		parts = append(parts, "stray "+string(stray.Address))
	}
	for _, address := range r.Departed {
		parts = append(parts, "departed "+string(address))
	}
	for _, intent := range r.Intents {
		parts = append(parts, fmt.Sprintf("intent %s:%d", intent.Node, intent.Epoch))
	}
	if r.Repair != "" {
		parts = append(parts, "repair")
	}
	return strings.ReplaceAll(strings.Join(parts, ", "), addressPrefix, "")
}
