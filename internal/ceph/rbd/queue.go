package rbd

/*
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <rbd/librbd.h>

// A transfer is a read or write under way. Its data follows it: whether librbd
// copies a write's data is up to a setting that a pool or an image can override.
typedef struct { uint64_t tag; size_t length; int write; } transfer;

static int start_transfer(rbd_image_t image, uint64_t tag, uint64_t offset, size_t length,
                          const char *data, const char *more, size_t more_length) {
	transfer *t = malloc(sizeof *t + length + more_length);
	if (!t)
		return -ENOMEM;
	*t = (transfer){tag, length + more_length, data != NULL};
	char *own = (char *)(t + 1);
	rbd_completion_t completion;
	rbd_aio_create_completion(t, NULL, &completion);
	// Both report their errors through the completion.
	if (!data)
		return rbd_aio_read(image, offset, length, own, completion);
	memcpy(own, data, length);
	if (more_length)
		memcpy(own + length, more, more_length);
	return rbd_aio_write(image, offset, t->length, own, completion);
}

typedef struct { transfer *transfer; ssize_t result; } ended;

static int collect_transfers(rbd_image_t image, ended *into, int most) {
	rbd_completion_t completions[most];
	int count = rbd_poll_io_events(image, completions, most);
	for (int i = 0; i < count; i++) {
		into[i] = (ended){rbd_aio_get_arg(completions[i]), rbd_aio_get_return_value(completions[i])};
		rbd_aio_release(completions[i]);
	}
	return count;
}
*/
import "C"

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
)

// Queue does a disk's reads and writes with no thread for each. Any goroutine may start them, and one collects them.
type Queue struct {
	disk *Disk
	// Ready is a file descriptor that is readable while there is something to collect.
	Ready int
	ended []C.ended
}

// Transfer is a read or write that has ended. A write has ended once the OSDs have it: librbd's cache is off.
type Transfer struct {
	Tag   uint64
	Write bool
	// Length is what was asked for, and Data what was read. Data is valid only during the call that gets it.
	Length int
	Data   []byte
	Err    error
}

// NewQueue returns the queue of a disk that is open.
func (d *Disk) NewQueue() (*Queue, error) {
	ready, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	queue := &Queue{disk: d, Ready: ready, ended: make([]C.ended, 64)}
	return queue, ceph.Result(C.rbd_set_image_notification(d.image, C.int(ready), C.EVENT_TYPE_EVENTFD))
}

// Read starts a read.
func (q *Queue) Read(tag, offset uint64, length int) error {
	return ceph.Result(C.start_transfer(q.disk.image, C.uint64_t(tag), C.uint64_t(offset), C.size_t(length),
		nil, nil, 0))
}

// Write starts a write of data and then more, and keeps neither.
func (q *Queue) Write(tag, offset uint64, data, more []byte) error {
	return ceph.Result(C.start_transfer(q.disk.image, C.uint64_t(tag), C.uint64_t(offset), C.size_t(len(data)),
		bytesOf(data), bytesOf(more), C.size_t(len(more))))
}

// Collect visits the transfers that have ended.
func (q *Queue) Collect(visit func(Transfer)) {
	var counter [8]byte
	_, _ = unix.Read(q.Ready, counter[:]) // first, so that none that ends meanwhile goes unnoticed
	for count := len(q.ended); count == len(q.ended); {
		count = int(C.collect_transfers(q.disk.image, unsafe.SliceData(q.ended), C.int(len(q.ended))))
		for _, ended := range q.ended[:count] {
			transfer := Transfer{
				Tag: uint64(ended.transfer.tag), Write: ended.transfer.write != 0, Length: int(ended.transfer.length),
				Err: ceph.Result(ended.result),
			}
			if !transfer.Write && transfer.Err == nil {
				data := unsafe.Add(unsafe.Pointer(ended.transfer), C.sizeof_transfer)
				transfer.Data = unsafe.Slice((*byte)(data), ended.result)
			}
			visit(transfer)
			C.free(unsafe.Pointer(ended.transfer))
		}
	}
}
