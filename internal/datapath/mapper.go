// Package datapath holds what the data paths share. A data path turns an image into a block device: package krbd
// through the kernel, and package fuse through a FUSE process under a loop device. Both give each mapping a Ceph
// client of its own, so that a fence hits nothing else.
package datapath

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// ErrFenced is what Check returns for a mapping that Ceph has cut off.
var ErrFenced = errors.New("its client has been blocklisted")

// ErrDetached is in the error of Check for a mapping whose device is gone, but that can still close cleanly.
var ErrDetached = errors.New("has been detached")

// Request says what to map.
type Request struct {
	Login ceph.Login
	// Monitors are from the monitor map, whichever addresses the cluster file has.
	Monitors ceph.Monitors
	// Msgr1OSDs are the running OSDs that have no msgr2.
	Msgr1OSDs []int
	Volume    volume.ID
	Pool      string
	Image     string
	ReadOnly  bool
	Encrypted bool
	Options   volume.NodeOptions
	// defaults are the map options in Options that came from Ceph.
	defaults []string
}

// Decryption says how to open an encrypted mapping.
type Decryption struct {
	Key volume.Passphrase
	// SectorSize is the header's. The device gets it on either data path, as what is on the device depends on it.
	SectorSize int
	ReadOnly   bool
}

// Register records the address of a new Ceph client.
type Register = func(entity.Address) error

// Mapper is a data path. A mapping is known by a name that the caller makes up
// beforehand, so that it is found again after a crash at any point.
type Mapper interface {
	// Map calls register with the new client's address, and does no I/O unless that
	// succeeds. After an error the caller must still call Unmap.
	Map(name string, request Request, register Register) (blockdev.Device, error)
	// Ciphertext returns a path at which an encrypted mapping has its image as that is stored, until Decrypt.
	Ciphertext(name string) string
	// Decrypt returns the device of an encrypted mapping, in place of the one from Map, which may be none.
	Decrypt(name string, how Decryption) (blockdev.Device, error)
	// Check returns why the mapping is known not to work, or nil. It does no I/O.
	Check(name string, device blockdev.Device) error
	// Refresh has the device take on the image's size.
	Refresh(name string) error
	// Limit caps the mapping's I/O, or refuses and says why it cannot.
	Limit(name string, device blockdev.Device, limits volume.Limits) error
	// Unmap removes the mapping if there is one, and with force even if the device is in use.
	// Clean means that it flushed and closed: none of its writes can still arrive.
	Unmap(name string, force bool) (clean bool, err error)
}

// NewName returns a name for a mapping.
func NewName() string { return NamePrefix + volume.NewToken() }

// NamePrefix begins the name of every mapping.
const NamePrefix = "palisade-"
