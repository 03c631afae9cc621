package rbd

/*
#include <stdlib.h>
#include <rbd/librbd.h>
*/
import "C"

import (
	"errors"
	"syscall"
	"unsafe"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Decrypt has librbd open the image's LUKS2 header. From then on the disk is the plain text that follows the header.
// It gives EPERM for a wrong key. No I/O may be under way.
//
// Before Ceph 18, librbd gets two parts of an encrypted clone wrong. Its flatten loses the header. And it takes the
// parent to be longer by the header, and fails all I/O that it would send there. So with such a librbd the clone first
// gets its own objects for both parts, and does not grow in use.
func (d *Disk) Decrypt(key []byte, readOnly bool) error {
	var overlap C.uint64_t
	if librbdBefore(18) {
		if err := ceph.Result(C.rbd_get_overlap(d.image, &overlap)); err != nil {
			return err
		}
	}
	size, err := d.Size()
	if err == nil && overlap > 0 {
		d.fixedSize.Store(size - volume.LUKSHeaderSize)
		if !readOnly {
			err = errors.Join(d.createObjects(0, volume.LUKSHeaderSize),
				d.createObjects(uint64(overlap), min(size, uint64(overlap)+volume.LUKSHeaderSize)))
		}
	}
	if err != nil {
		return err
	}
	passphrase := C.CBytes(key)
	defer C.free(passphrase)
	options := C.rbd_encryption_luks2_format_options_t{
		passphrase: (*C.char)(passphrase), passphrase_size: C.size_t(len(key)),
	}
	return ceph.Result(C.rbd_encryption_load(d.image, C.RBD_ENCRYPTION_FORMAT_LUKS2,
		C.rbd_encryption_options_t(unsafe.Pointer(&options)), C.size_t(unsafe.Sizeof(options))))
}

// createObjects makes each object of a range exist, and changes no byte, even beside another writer.
func (d *Disk) createObjects(start, end uint64) error {
	var unit, mismatch C.uint64_t
	if err := ceph.Result(C.rbd_get_stripe_unit(d.image, &unit)); err != nil {
		return err
	}
	const sector = 512
	same := (*C.char)(C.malloc(sector))
	defer C.free(unsafe.Pointer(same))
	for at := C.uint64_t(start); at < C.uint64_t(end); at += unit - at%unit {
		err := ceph.Result(C.rbd_read(d.image, at, sector, same))
		if err == nil {
			err = ceph.Result(C.rbd_compare_and_write(d.image, at, sector, same, same, &mismatch, 0))
		}
		if err != nil && !errors.Is(err, syscall.EILSEQ) {
			return err
		}
	}
	return nil
}
