package fuse

import (
	"bytes"
	"encoding/binary"
	"unsafe"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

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
	if view[gofuse.InHeader](request).Opcode == opRead {
		in := view[gofuse.ReadIn](request)
		return transfer{id: in.Unique, offset: in.Offset, size: int(in.Size)}
	}
	in := view[gofuse.WriteIn](request)
	return transfer{id: in.Unique, offset: in.Offset, size: int(in.Size), data: request[unsafe.Sizeof(*in):]}
}

func (t transfer) isWrite() bool { return t.data != nil }

// continues reports whether t goes on where first ends.
func (t transfer) continues(first transfer) bool {
	return first.size > 0 && first.isWrite() == t.isWrite() && first.offset+uint64(first.size) == t.offset
}

// accept never waits: the request that ends a pause comes through this loop too.
func (l *loop) accept(next transfer) {
	if flow := &l.file.flow; !flow.free() {
		next.data = bytes.Clone(next.data)
		l.offLoop.Go(func() {
			if next.isWrite() {
				flow.admitWrite(next.size)
			} else {
				flow.admitRead(next.size)
			}
			l.start(next, transfer{})
		})
		return
	}
	if first := l.held; next.continues(first) {
		l.held = transfer{}
		started := l.start(first, next)
		if started {
			l.seconds[first.id] = transfer{id: next.id, size: next.size}
		}
		return
	}
	l.startHeld()
	if next.size < halfSize || next.size >= maxTransfer {
		l.start(next, transfer{})
		return
	}
	l.held = next
	l.buffer, l.spare = l.spare, l.buffer
}

func (l *loop) startHeld() {
	if l.held.size > 0 {
		l.start(l.held, transfer{})
		l.held = transfer{}
	}
}

// start sends a transfer to Ceph, as one with the second if that is set. If it cannot, it fails them.
func (l *loop) start(first, second transfer) (started bool) {
	status := l.file.do("read or write", func() error {
		if first.isWrite() {
			return l.queue.Write(first.id, first.offset, first.data, second.data)
		}
		return l.queue.Read(first.id, first.offset, first.size+second.size)
	})
	if status != gofuse.OK {
		l.reply(first.id, status, nil)
		if second.size > 0 {
			l.reply(second.id, status, nil)
		}
	}
	return status == gofuse.OK
}

func (l *loop) finish(ended rbd.Transfer) {
	status := gofuse.OK
	if ended.Err != nil {
		status = l.file.failed("read or write", ended.Err)
	}
	second, paired := l.seconds[ended.Tag]
	firstSize := ended.Length - second.size
	cut := min(firstSize, len(ended.Data))
	answer := func(id uint64, size int, payload []byte) {
		if ended.Write && status == gofuse.OK {
			payload = make([]byte, unsafe.Sizeof(gofuse.WriteOut{}))
			binary.NativeEndian.PutUint32(payload, uint32(size))
		}
		l.reply(id, status, payload)
	}
	answer(ended.Tag, firstSize, ended.Data[:cut])
	if paired {
		delete(l.seconds, ended.Tag)
		answer(second.id, second.size, ended.Data[cut:])
	}
}
