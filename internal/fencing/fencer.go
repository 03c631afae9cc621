// Package fencing runs the fencing protocol: it reads a volume's record, asks package record what may happen, acts on
// Ceph, and stores the outcome by compare-and-swap. Any number of fencers may work on one volume at once.
package fencing

import (
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Records is where a volume's record is kept.
type Records interface {
	Load() (*record.Record, error)
	// Save returns volume.ErrConflict if the record has changed since it was loaded.
	Save(*record.Record) error
}

// Image shows who has a volume's image open.
type Image interface {
	Users() ([]entity.User, error)
	Identify([]entity.User) ([]record.ForeignClient, error)
	Ping(timeout time.Duration) ([]string, error)
	// Abandoned reports whether a controller's connection that has missed a ping will never let go of the image.
	Abandoned(entity.Address) (bool, error)
	BreakLock(entity.Address) error
}

// Blocklist is the blocklist of a volume's cluster, and the ledger.
type Blocklist interface {
	Note(target record.Target, volumeName string) error
	BlocklistStatus(entity.Address) (record.BlocklistStatus, error)
	Block(entity.Address) error
	Unblock(entity.Address) error
	AwaitLatestMap() error
}

// MetadataServers are the active servers of a CephFS volume's filesystem.
type MetadataServers interface {
	// Barrier waits until each server has the newest OSD map, and so opens no session for a blocklisted client. It then
	// returns the clients that still have a session with any of them. It fails unless every rank has an active server.
	Barrier() (sessions []entity.Address, err error)
	Sleep(duration time.Duration, awaiting string) error
}

// Fenceable is what it takes to fence one of an image's clients.
type Fenceable interface {
	Blocklist
	BreakLock(entity.Address) error
}

// Volume is all that the protocol needs of one volume.
type Volume interface {
	Records
	Image
	Blocklist
	// MetadataServers are asked only about a CephFS volume, whose Image has only Users.
	MetadataServers
}

// Fencer holds the protocol's settings. It keeps no state that safety depends on.
type Fencer struct {
	// TakeoverAfter is how long a holder may be silent before another node can take its volume.
	TakeoverAfter time.Duration
	// Heartbeat reports on a node's heartbeat. Where it is nil, no holder counts as silent.
	Heartbeat func(node string) record.Heartbeat
	// Reported, which may be nil, returns what a node's heartbeat says is wrong with a volume there.
	Reported func(node, handle string) volume.Health
	// Observers hear of each refusal and fence. They must not block.
	Observers []func(Event)
	// Clock is time.Now where it is nil.
	Clock func() time.Time

	repairs repairAges
}

func (f *Fencer) now() time.Time {
	if f.Clock != nil {
		return f.Clock()
	}
	return time.Now()
}

// stamp is the time as records hold it.
func (f *Fencer) stamp() time.Time { return f.now().UTC().Truncate(time.Millisecond) }

func (f *Fencer) heartbeatOf(node string) record.Heartbeat {
	if f.Heartbeat == nil {
		return record.Heartbeat{}
	}
	return f.Heartbeat(node)
}

// errAgain says that a step is done and that the record must be read anew.
var errAgain = errors.New("read the record again")

// Update applies change to the record and stores it, starting over whenever
// somebody else was quicker. It returns the record as it was stored.
func Update(records Records, change func(*record.Record) error) (*record.Record, error) {
	for {
		rec, err := records.Load()
		if err != nil {
			return nil, err
		}
		if err = change(rec); err == nil {
			err = records.Save(rec)
		}
		if !errors.Is(err, volume.ErrConflict) && !errors.Is(err, errAgain) {
			return rec, err
		}
	}
}

// Apply is Update for a rule that cannot fail.
func Apply(records Records, rule func(*record.Record)) (*record.Record, error) {
	return Update(records, func(rec *record.Record) error {
		rule(rec)
		return nil
	})
}

// saveAndRepeat stores a step on the way, and has Update start over.
func saveAndRepeat(records Records, rec *record.Record) error {
	if err := records.Save(rec); err != nil {
		return err
	}
	return errAgain
}
