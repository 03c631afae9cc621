// Package staging stacks and unstacks the layers of a volume on a node, in the order that fencing depends on.
// It reaches Ceph and the kernel only through interfaces, so test/model runs this code over a modelled machine.
package staging

import (
	"errors"
	"fmt"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Ceph reaches the volume in Ceph. After an error the work may still be running.
type Ceph interface {
	// WithinDeadline runs work for as long as the caller waits.
	WithinDeadline(work func(fencing.Volume) error) error
	// Regardless runs work whether or not the caller still waits.
	Regardless(work func(fencing.Volume) error) error
	// Load reads the record whether or not the caller still waits.
	Load() (*record.Record, error)
	// Explain adds its cause to the failure of a staging, if Ceph shows one.
	Explain(failure error) error
}

// State is what the node remembers of the volume.
type State interface {
	// Step names what is being done, for a caller whose time runs out.
	Step(doing string)
	// SaveClient is called before each step that a later plugin may have to undo.
	SaveClient(Client) error
	// SaveStaged is called once every layer is up.
	SaveStaged() error
	// Forget is called once every layer is down.
	Forget() error
}

// Mapping is the volume's own Ceph client on this node, and the device that it serves.
type Mapping interface {
	// Plan chooses how to map the volume. It makes no client.
	Plan() (fencing.Staging, error)
	// Map makes the client, calls register with its address, and does no I/O unless that succeeds.
	Map(register func(entity.Address) error) error
	// Unmap removes the mapping if there is one. Clean means that none of its writes can still arrive.
	Unmap(force bool) (clean bool, err error)
	Health() volume.Health
}

// Filesystem is the filesystem on the mapping's device.
type Filesystem interface {
	// StartsBlank reports whether the start of the device is all zeroes.
	StartsBlank() (bool, error)
	// Formatter returns the function that formats the device, or why this node cannot.
	Formatter() (format func() error, err error)
	// Mount checks, mounts and grows the filesystem.
	Mount(*record.Record) error
	Unmount(lazy bool) error
	Health() volume.Health
}

// BlockDevice is the mapping's device as the pods of a block volume have it.
type BlockDevice interface {
	// Unbind takes the device's node from every pod.
	Unbind(lazy bool) error
}

// Limits caps the mapping's I/O.
type Limits interface {
	Apply() error
	Lift(force bool)
}

// Client is a mapping's Ceph client. Each field is empty until staging has come that far.
type Client struct {
	Ticket  record.Ticket
	Address entity.Address
}

// Volume is one mapping of a volume on a node, for the length of one call.
type Volume struct {
	// Name is the volume's name in messages, and MappingName the mapping's name in the record.
	Name, MappingName string
	Access            volume.Access
	// CephFS is set for a subvolume, whose client is its mount. It has only a Mapping.
	CephFS bool
	// Replay is set for the writable mapping that replays a read-only volume's journal. No pod ever gets it.
	Replay bool
	// Unfinished is set if the staging has not reached its end, so that Client may never have been registered.
	Unfinished bool
	Client     Client

	Fencer      *fencing.Fencer
	Ceph        Ceph
	State       State
	Mapping     Mapping
	Filesystem  Filesystem
	BlockDevice BlockDevice
	Limits      Limits
	// Cipher is nil for a volume that is not encrypted.
	Cipher Cipher

	// record is as the format layer read it, with the client registered.
	record *record.Record
	// unmapped is set once the mapping is gone, and closedCleanly if it flushed first.
	unmapped, closedCleanly bool
}

// stack lists the volume's layers.
func (v *Volume) stack() Stack {
	if v.CephFS {
		return Stack{mapLayer{v}}
	}
	device := Stack{mapLayer{v}}
	if v.Cipher != nil {
		device = Stack{keyLayer{v}, mapLayer{v}, decryptLayer{v}}
	}
	if v.Access.Block {
		return append(device, blockLayer{v}, limitLayer{v})
	}
	return append(device, formatLayer{v}, mountLayer{v}, limitLayer{v})
}

// Stage builds every layer. After a failure it removes them all again.
func (v *Volume) Stage() error {
	err := v.stack().Up()
	if err == nil {
		err = v.finish()
	}
	begun := v.Client.Ticket != record.Ticket{}
	if err == nil || !begun {
		return err
	}
	err = v.Ceph.Explain(err)
	return errors.Join(err, v.Unstage(false))
}

func (v *Volume) finish() error {
	if v.Replay {
		return v.Unstage(false) // mounting has replayed the journal
	}
	return v.State.SaveStaged()
}

// Unstage removes every layer. Force is for a mapping that is broken, and removes it even from under its users.
func (v *Volume) Unstage(force bool) error {
	if err := v.stack().Down(force); err != nil {
		return err
	}
	return v.State.Forget()
}

// Health says what is wrong with a staged volume, without asking Ceph.
func (v *Volume) Health() volume.Health { return v.stack().Health() }

// named puts the volume's name before an error.
func (v *Volume) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("volume %s: %w", v.Name, err)
}
