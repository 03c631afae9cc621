package datapath

import (
	"bytes"
	"encoding/binary"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/palisade-csi/palisade/internal/ceph/rbd"
)

// A loop device cuts a request after 128 segments, so a 1 MiB one comes as two. Ceph does
// better with them joined, so one of this size waits for the request that is right behind it.
const halfSize = 128 * pageSize

// transfer is a read or a write that the kernel has asked for.
type transfer struct {
	id, offset uint64
	size       int
	// data is nil for a read.
	data []byte
}

func parseTransfer(request []byte) transfer {
	if view[fuse.InHeader](request).Opcode == opRead {
		in := view[fuse.ReadIn](request)
		return transfer{id: in.Unique, offset: in.Offset, size: int(in.Size)}
	}
	in := view[fuse.WriteIn](request)
	return transfer{id: in.Unique, offset: in.Offset, size: int(in.Size), data: request[unsafe.Sizeof(*in):]}
}

func (t transfer) isWrite() bool { return t.data != nil }

// accept never waits, or a pause could not be ended.
func (l *fuseLoop) accept(next transfer) {
	if flow := &l.file.flow; !flow.free() {
		next.data = bytes.Clone(next.data)
		l.aside.Go(func() {
			if next.isWrite() {
				flow.admitWrite(next.size)
			} else {
				flow.admitRead(next.size)
			}
			l.start(next, transfer{})
		})
		return
	}
	if first := l.held; first.size > 0 && first.isWrite() == next.isWrite() && first.offset+uint64(first.size) == next.offset {
		if l.held = (transfer{}); l.start(first, next) {
			l.seconds[first.id] = transfer{id: next.id, size: next.size}
		}
		return
	}
	if l.startHeld(); next.size >= halfSize && next.size < maxTransfer {
		l.held, l.buffer, l.spare = next, l.spare, l.buffer
	} else {
		l.start(next, transfer{})
	}
}

func (l *fuseLoop) startHeld() {
	if l.held.size > 0 {
		l.start(l.held, transfer{})
		l.held = transfer{}
	}
}

// start sends a transfer to Ceph, as one with the second if that is set. If it cannot, it fails them.
func (l *fuseLoop) start(first, second transfer) (started bool) {
	status := l.file.do("read or write", func() error {
		if first.isWrite() {
			return l.queue.Write(first.id, first.offset, first.data, second.data)
		}
		return l.queue.Read(first.id, first.offset, first.size+second.size)
	})
	if status != fuse.OK {
		if l.reply(first.id, status, nil); second.size > 0 {
			l.reply(second.id, status, nil)
		}
	}
	return status == fuse.OK
}

func (l *fuseLoop) finish(ended rbd.Transfer) {
	status := fuse.OK
	if ended.Err != nil {
		status = l.file.failed("read or write", ended.Err)
	}
	second, paired := l.seconds[ended.Tag]
	firstSize := ended.Length - second.size
	cut := min(firstSize, len(ended.Data))
	answer := func(id uint64, size int, payload []byte) {
		if ended.Write && status == fuse.OK {
			payload = make([]byte, unsafe.Sizeof(fuse.WriteOut{}))
			binary.NativeEndian.PutUint32(payload, uint32(size))
		}
		l.reply(id, status, payload)
	}
	if answer(ended.Tag, firstSize, ended.Data[:cut]); paired {
		delete(l.seconds, ended.Tag)
		answer(second.id, second.size, ended.Data[cut:])
	}
}
