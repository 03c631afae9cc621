// Package record is the volume record and the rules for changing it. It is pure:
// it does no I/O and reads no clock. Package fencing runs these rules against Ceph.
package record

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Format is the newest version of the record. An older driver drops fields
	// that it does not know, so a new field that matters needs a new version.
	Format = 5
	// MaxRecordSize bounds an encoded record.
	MaxRecordSize = 1 << 20
)

// ErrUnreadable is in the error for a record that is damaged, or newer than this program.
var ErrUnreadable = errors.New("the volume record is unreadable")

// Phase is where a volume is in its life.
type Phase string

// A deleting volume is granted to nobody. A purging one can no longer be brought back.
// Only a CephFS volume has a record while it is creating.
const (
	Creating Phase = "creating"
	Ready    Phase = "ready"
	Deleting Phase = "deleting"
	Purging  Phase = "purging"
)

// State is where a holder is in its life.
type State string

// A revoking holder blocks everyone until it is fenced. A released one blocks only its own node.
const (
	Granted  State = "granted"
	Revoking State = "revoking"
	Released State = "released"
)

// Record is all that Palisade knows about one image.
type Record struct {
	Format      int            `json:"format"`
	Incarnation string         `json:"incarnation"`
	Epoch       uint64         `json:"epoch"`
	Phase       Phase          `json:"phase"`
	Content     volume.Content `json:"content"`
	Spec        volume.Spec    `json:"spec"`
	// Revision rises with each change, so that no value ever repeats. A compare-and-swap would not notice a repeat.
	Revision uint64 `json:"revision"`

	// Growing is set while a node grows the filesystem with no journal.
	// An older driver loses this flag and then refuses to mount, which is safe.
	Growing bool `json:"growing,omitempty"`

	Holders []Holder `json:"holders,omitempty"`
	Intents []Intent `json:"intents,omitempty"`
	// PendingFences are clients that belong to no holder and must be fenced before the next grant.
	PendingFences []Target `json:"strays,omitempty"`
	// Departed are clients that a reboot proved gone. Their watches linger a while.
	Departed []entity.Address `json:"departed,omitempty"`
	// Repair is the token of whoever is replacing a blocklist entry that is too short.
	Repair string `json:"repair,omitempty"`

	Snapshots []volume.Snapshot `json:"snapshots,omitempty"`
	// Views are the read-only CephFS volumes that show one of the snapshots, and so keep it.
	Views []View `json:"views,omitempty"`
	// Parent is the snapshot that this image is a clone of, until it is flattened.
	// On CephFS it is the snapshot that is being copied, or that a view shows.
	Parent  *volume.SnapshotID `json:"parent,omitempty"`
	Flatten bool               `json:"flatten,omitempty"`
	// Tried is when a call last left the volume in the phase Creating.
	Tried   time.Time `json:"tried,omitzero"`
	Deleted time.Time `json:"deleted,omitzero"`
	Trashed bool      `json:"trashed,omitempty"`

	stored string
}

// Holder is a node that the volume is published to.
type Holder struct {
	Node   string        `json:"node"`
	Handle string        `json:"handle"`
	Access volume.Access `json:"access"`
	Epoch  uint64        `json:"epoch"`
	State  State         `json:"state"`
	Since  time.Time     `json:"since"`
	Client *Client       `json:"client,omitempty"`
	// IdleSince is when the holder last came to have no client.
	IdleSince time.Time `json:"idleSince,omitzero"`
	// Retired rises to void the holder's tickets: when its client is taken out without a clean close,
	// and when another holder starts a replay or may write the LUKS header.
	Retired uint64 `json:"retired,omitempty"`
	// Replaying is set while a read-only holder may write, alone, to replay the filesystem's journal.
	Replaying bool `json:"replaying,omitempty"`
	// Reason says why the holder is being revoked, and Release that it then stays listed.
	Reason  string `json:"reason,omitempty"`
	Release bool   `json:"release,omitempty"`
}

// Client is the Ceph client of one mapping.
type Client struct {
	Address entity.Address `json:"address"`
	Boot    Boot           `json:"boot"`
	// Mapping is the node's name for the mapping, by which a plugin that has lost its state finds it.
	Mapping string `json:"mapping,omitempty"`
}

// Boot is one run of one machine's kernel.
type Boot struct {
	ID string `json:"id"`
	// Machine and Host tell a reboot from another machine under the same node name.
	Machine string `json:"machine"`
	Host    string `json:"host"`
}

// Follows reports whether b proves that everything of an earlier boot is gone.
func (b Boot) Follows(earlier Boot) bool {
	return b.ID != earlier.ID && b.Machine == earlier.Machine && b.Host == earlier.Host
}

// Intent says that a node is mapping with krbd, whose address is known only afterwards.
type Intent struct {
	Node  string `json:"node"`
	Epoch uint64 `json:"epoch"`
	Host  string `json:"host"`
}

// Target is a client to fence, with what the ledger says about it.
type Target struct {
	Client
	Node   string `json:"node,omitempty"`
	Reason string `json:"reason"`
}

// New returns the record of a new volume.
func New(spec volume.Spec, content volume.Content, incarnation string) *Record {
	return &Record{Format: 1, Incarnation: incarnation, Phase: Ready, Content: content, Spec: spec}
}

// Decode reads a stored record. One that is damaged or newer is a refusal, never a guess.
func Decode(stored string) (*Record, error) {
	if len(stored) > MaxRecordSize {
		return nil, volume.ErrRefused.Errorf("%w: it has %d bytes, and at most %d are allowed",
			ErrUnreadable, len(stored), MaxRecordSize)
	}
	rec := &Record{stored: stored}
	err := json.Unmarshal([]byte(stored), rec)
	if rec.Format > Format {
		return nil, volume.ErrRefused.Errorf("%w: it has format %d, and this Palisade reads up to %d, so upgrade it",
			ErrUnreadable, rec.Format, Format)
	}
	if err == nil {
		err = rec.check()
	}
	if err != nil {
		return nil, volume.ErrRefused.Errorf("%w, so nobody can tell who holds the volume: %w", ErrUnreadable, err)
	}
	return rec, nil
}

// Encode returns the record as it is to be stored.
func (r *Record) Encode() (string, error) {
	if err := r.check(); err != nil {
		return "", fmt.Errorf("refusing to store a bad record: %w", err)
	}
	r.Format = r.oldestFormat()
	encoded, err := json.Marshal(r)
	if err == nil && string(encoded) != r.stored {
		changed := *r
		changed.Revision++
		encoded, err = json.Marshal(changed)
	}
	if len(encoded) > MaxRecordSize {
		return "", volume.ErrExhausted.Errorf("the record of volume %s would pass %d bytes", r.Spec, MaxRecordSize)
	}
	return string(encoded), err
}

// oldestFormat returns the oldest version that can express the record, so that older drivers can still read
// every volume that uses no newer feature.
func (r *Record) oldestFormat() int {
	if r.Spec.Encrypted() {
		return 5
	}
	if r.Spec.OnCephFS() {
		return 4
	}
	if r.find(func(h Holder) bool { return h.Replaying }) != nil {
		return 3
	}
	inGroup := r.findSnapshot(func(s volume.Snapshot) bool { return s.Group != "" }) != nil
	if r.Spec.Tuning != (volume.Tuning{}) || inGroup {
		return 2
	}
	return 1
}

// Stored returns what the record was decoded from: the value that a compare-and-swap must find.
func (r *Record) Stored() string { return r.stored }

func (r *Record) check() error {
	switch {
	case r.Format < 1:
		return errors.New("it has no format version")
	case !slices.Contains([]Phase{Creating, Ready, Deleting, Purging}, r.Phase):
		return fmt.Errorf("unknown phase %.32q", r.Phase)
	case !slices.Contains([]volume.Content{volume.Blank, volume.Formatting, volume.Used}, r.Content):
		return fmt.Errorf("unknown content %.32q", r.Content)
	}
	var errs []error
	for _, holder := range r.Holders {
		if !slices.Contains([]State{Granted, Revoking, Released}, holder.State) || holder.Epoch > r.Epoch {
			return fmt.Errorf("holder %.64q has state %.32q at epoch %d of %d",
				holder.Node, holder.State, holder.Epoch, r.Epoch)
		}
		if holder.Client != nil {
			errs = append(errs, holder.Client.Address.CheckSingle())
		}
	}
	for _, pending := range r.PendingFences {
		errs = append(errs, pending.Address.CheckSingle())
	}
	return errors.Join(errs...)
}

// CheckReady refuses a volume that has been deleted, or does not exist yet.
func (r *Record) CheckReady() error {
	if r.Phase == Creating {
		return volume.ErrNotFound.Errorf("volume %s is still being created", r.Spec)
	}
	if r.Phase != Ready {
		return volume.ErrNotFound.Errorf("volume %s has been deleted", r.Spec)
	}
	return nil
}

// Holder returns the node's hold through that handle, in any state, or nil.
func (r *Record) Holder(node, handle string) *Holder {
	return r.find(func(h Holder) bool { return h.Node == node && h.Handle == handle })
}

// granted returns the holder of that epoch if its grant still stands, or nil.
func (r *Record) granted(epoch uint64) *Holder {
	return r.find(func(h Holder) bool { return h.Epoch == epoch && h.State == Granted })
}

func (r *Record) find(match func(Holder) bool) *Holder {
	if i := slices.IndexFunc(r.Holders, match); i >= 0 {
		return &r.Holders[i]
	}
	return nil
}

// Uses reports whether the holder's client has that address.
func (h Holder) Uses(address entity.Address) bool {
	return h.Client != nil && h.Client.Address == address
}

// Writes reports whether the holder's client may write.
func (h Holder) Writes() bool { return !h.Access.ReadOnly || h.Replaying }
