package rbd

import (
	"encoding/binary"
	"errors"
	"syscall"
	"time"

	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/volume"
)

const trashObject = "rbd_trash"

// The states of an entry in RBD's trash.
const (
	trashNormal    = 0
	trashMoving    = 1
	trashRestoring = 3
)

// TrashEntry is an image as the trash has it, if it does.
type TrashEntry Image

// MoveToTrash moves an image to the trash, where Ceph guards it for the delay.
func (d Directory) MoveToTrash(name string, delay time.Duration) error {
	move := func() error {
		err := d.Pool.CallInTurn("move image "+d.Pool.Name+"/"+name+" to the trash", func() error {
			return librbd.GetImage(d.Pool.IO(), name).Trash(delay)
		})
		if errors.Is(err, syscall.EBUSY) { // what librbd says whenever it could not take the lock
			return volume.ErrBusy.Errorf("%w: try again", err)
		}
		return err
	}
	// In a full pool librbd cannot create the trash's own object, and says ENOENT.
	if err := move(); !errors.Is(err, syscall.ENOENT) {
		return err
	}
	if err := d.Pool.CreateObject(trashObject); err != nil {
		return err
	}
	return move()
}

// Restore brings an image back under that name.
func (t TrashEntry) Restore(name string) error {
	return Image(t).call("restore", func() error { return librbd.TrashRestore(t.Pool.IO(), t.ID, name) })
}

// Mend resets the entry of an image whose move into or out of the trash
// was interrupted. Librbd refuses such an entry, and has no call that mends it.
func (t TrashEntry) Mend() error {
	return t.Pool.Call("mend the trash entry of image "+t.ID, func() error {
		for _, torn := range []byte{trashMoving, trashRestoring} {
			request := binary.LittleEndian.AppendUint32(nil, uint32(len(t.ID)))
			request = append(append(request, t.ID...), trashNormal, torn)
			err := callRBDClass(t.Pool, trashObject, "trash_state_set", request)
			if ceph.ErrnoOf(err) != syscall.ESTALE {
				return ceph.Ignore(err, syscall.ENOENT)
			}
		}
		return nil
	})
}

// Exists reports whether the trash lists the image.
func (t TrashEntry) Exists() (bool, error) {
	entry, err := omap.Of(t.Pool, trashObject).Get("id_" + t.ID)
	return entry != "", err
}
