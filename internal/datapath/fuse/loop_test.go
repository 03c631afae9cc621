package fuse

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/datapath/daemon"
)

// memoryQueue is an image in memory. Its transfers end when they are collected.
type memoryQueue struct {
	mu    sync.Mutex
	image []byte
	ended []rbd.Transfer
	// startErr fails the start of each transfer, and endErr its end.
	startErr, endErr error
}

func (q *memoryQueue) Read(tag, offset uint64, length int) error {
	return q.start(rbd.Transfer{Tag: tag, Length: length, Data: q.image[offset:][:length]})
}

func (q *memoryQueue) Write(tag, offset uint64, data, more []byte) error {
	length := copy(q.image[offset:], slices.Concat(data, more))
	return q.start(rbd.Transfer{Tag: tag, Write: true, Length: length})
}

func (q *memoryQueue) start(transfer rbd.Transfer) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.endErr != nil {
		transfer.Data, transfer.Err = nil, q.endErr
	}
	if q.startErr == nil {
		q.ended = append(q.ended, transfer)
	}
	return q.startErr
}

func (q *memoryQueue) Collect(visit func(rbd.Transfer)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, transfer := range q.ended {
		visit(transfer)
	}
	q.ended = nil
}

func (q *memoryQueue) underWay() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.ended)
}

// fakeKernel hands a loop its requests, and has it write its replies to a file.
type fakeKernel struct {
	*loop
	t      *testing.T
	memory *memoryQueue
	lastID uint64
}

func newKernel(t *testing.T) *fakeKernel {
	t.Helper()
	replies, err := unix.MemfdCreate("replies", 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(replies) })
	memory := &memoryQueue{image: make([]byte, 4*maxTransfer)}
	file := &imageFile{RawFileSystem: gofuse.NewDefaultRawFileSystem(), dir: dirAt(t.TempDir())}
	l, err := newLoop(file, memory, replies, -1)
	if err != nil {
		t.Fatal(err)
	}
	return &fakeKernel{loop: l, t: t, memory: memory}
}

// send puts a request into the loop's buffer, as a read of /dev/fuse does. A write has its id in every byte.
func (k *fakeKernel) send(opcode uint32, offset, size int) (id uint64) {
	k.lastID++
	header := gofuse.InHeader{Opcode: opcode, Unique: k.lastID}
	in := gofuse.WriteIn{InHeader: header, Offset: uint64(offset), Size: uint32(size)} // ReadIn has the same layout
	*view[gofuse.WriteIn](k.buffer) = in
	length := int(unsafe.Sizeof(in))
	if opcode == opWrite {
		length += copy(k.buffer[length:], bytes.Repeat([]byte{byte(k.lastID)}, size))
	}
	k.dispatch(k.buffer[:length])
	return k.lastID
}

type answer struct {
	status  gofuse.Status
	payload []byte
}

// answers ends all transfers, and returns every reply so far by the id of its request.
func (k *fakeKernel) answers() map[uint64]answer {
	k.startHeld()
	k.memory.Collect(k.finish)
	written := make([]byte, len(k.memory.image))
	n, err := unix.Pread(k.device, written, 0)
	if err != nil {
		k.t.Fatal(err)
	}
	answers := map[uint64]answer{}
	for rest := written[:n]; len(rest) > 0; {
		var header gofuse.OutHeader
		size, err := binary.Decode(rest, binary.NativeEndian, &header)
		if _, twice := answers[header.Unique]; err != nil || twice {
			k.t.Fatalf("reply %+v: twice = %t, %v", header, twice, err)
		}
		answers[header.Unique] = answer{gofuse.Status(-header.Status), rest[size:header.Length]}
		rest = rest[header.Length:]
	}
	return answers
}

func (k *fakeKernel) control(attribute, value string, want gofuse.Status) {
	k.t.Helper()
	if got := k.file.SetXAttr(nil, nil, attribute, []byte(value)); got != want {
		k.t.Fatalf("%s=%s: got %v, want %v", attribute, value, got, want)
	}
}

func (k *fakeKernel) expectUnderWay(want int) {
	k.t.Helper()
	synctest.Wait()
	if got := k.memory.underWay(); got != want {
		k.t.Fatalf("%d transfers were started, want %d", got, want)
	}
}

func TestPairing(t *testing.T) {
	type request struct {
		opcode       uint32
		offset, size int
	}
	const half = halfSize
	for name, c := range map[string]struct {
		requests  []request
		transfers int
	}{
		"two halves of a write": {[]request{{opWrite, 0, half}, {opWrite, half, half}}, 1},
		"two halves of a read":  {[]request{{opRead, 0, half}, {opRead, half, half}}, 1},
		"a half and a tail":     {[]request{{opRead, 0, half}, {opRead, half, pageSize}}, 1},
		"a lone half":           {[]request{{opWrite, 0, half}}, 1},
		"three halves":          {[]request{{opWrite, 0, half}, {opWrite, half, half}, {opWrite, 2 * half, half}}, 2},
		"a gap":                 {[]request{{opWrite, 0, half}, {opWrite, 2 * half, half}}, 2},
		"a write, then a read":  {[]request{{opWrite, 0, half}, {opRead, half, half}}, 2},
		"small neighbours":      {[]request{{opWrite, 0, pageSize}, {opWrite, pageSize, pageSize}}, 2},
		"whole ones":            {[]request{{opRead, 0, maxTransfer}, {opRead, maxTransfer, maxTransfer}}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			k := newKernel(t)
			for page := range len(k.memory.image) / pageSize {
				binary.BigEndian.PutUint32(k.memory.image[page*pageSize:], uint32(page))
			}
			for _, r := range c.requests {
				k.send(r.opcode, r.offset, r.size)
			}
			k.startHeld()
			if got := k.memory.underWay(); got != c.transfers {
				t.Errorf("got %d transfers, want %d", got, c.transfers)
			}
			answers := k.answers()
			for i, r := range c.requests {
				got, stored := answers[uint64(i+1)], k.memory.image[r.offset:][:r.size]
				right := bytes.Equal(got.payload, stored)
				if r.opcode == opWrite {
					right = int(binary.NativeEndian.Uint32(got.payload)) == r.size &&
						bytes.Count(stored, []byte{byte(i + 1)}) == r.size
				}
				if got.status != gofuse.OK || !right {
					t.Errorf("request %d: got %v, and the right data = %t", i+1, got.status, right)
				}
			}
			if len(k.seconds) > 0 {
				t.Errorf("pairs are left: %v", k.seconds)
			}
		})
	}
}

func TestBothHalvesOfAPairFail(t *testing.T) {
	for _, errs := range [][2]error{{syscall.ENOMEM, nil}, {nil, syscall.EIO}} {
		for _, opcode := range []uint32{opRead, opWrite} {
			k := newKernel(t)
			k.memory.startErr, k.memory.endErr = errs[0], errs[1]
			first, second := k.send(opcode, 0, halfSize), k.send(opcode, halfSize, halfSize)
			answers := k.answers()
			if answers[first].status != gofuse.EIO || answers[second].status != gofuse.EIO || len(k.seconds) > 0 {
				t.Errorf("%v: got %v, and the pairs %v", errs, answers, k.seconds)
			}
		}
	}
}

func TestNothingReachesCephAfterAFence(t *testing.T) {
	k := newKernel(t)
	k.memory.endErr = ceph.Blocklisted
	k.send(opRead, 0, pageSize)
	k.answers()
	k.memory.endErr = nil // somebody has lifted the blocklist entry
	write := k.send(opWrite, 0, pageSize)
	if k.answers()[write].status != gofuse.EIO || k.memory.image[0] != 0 || k.file.Fsync(nil, nil) != gofuse.EIO {
		t.Error("a fenced mapper took a write or a flush")
	}
	if !k.file.dir.Marked(daemon.FencedMark) {
		t.Error("the plugin is not told of the fence")
	}
}

func TestAPauseHoldsBackWritesAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := newKernel(t)
		k.control(pauseAttribute, "a", gofuse.OK)
		k.send(opWrite, 0, pageSize)
		k.send(opWrite, pageSize, pageSize) // through the same buffer
		k.send(opRead, maxTransfer, pageSize)
		k.control(pauseAttribute, "b", gofuse.EBUSY)
		k.control(resumeAttribute, "b", gofuse.Status(syscall.ESTALE))
		k.expectUnderWay(1)

		k.control(resumeAttribute, "a", gofuse.OK)
		k.expectUnderWay(3)
		if first, second := k.memory.image[0], k.memory.image[pageSize]; first != 1 || second != 2 {
			t.Errorf("the writes stored %d and %d", first, second)
		}
	})
}

// The clock in these is synctest's.
func TestAPauseEndsByItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := newKernel(t)
		k.control(pauseAttribute, "a", gofuse.OK)
		k.send(opWrite, 0, pageSize)
		time.Sleep(PauseLimit - time.Second)
		k.expectUnderWay(0)
		time.Sleep(time.Second)
		k.expectUnderWay(1)
		k.control(resumeAttribute, "a", gofuse.Status(syscall.ESTALE))
	})
}

func TestALiftedLimitFreesAWaitingRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := newKernel(t)
		k.control(limitsAttribute, "not JSON", gofuse.EINVAL)
		k.control("user.other", "", gofuse.ENOTSUP)
		k.control(limitsAttribute, `{"writeBPS": 1000}`, gofuse.OK)
		k.send(opWrite, 0, halfSize)
		k.send(opRead, maxTransfer, halfSize)
		time.Sleep(time.Minute)
		k.expectUnderWay(1)
		k.control(limitsAttribute, "{}", gofuse.OK)
		time.Sleep(time.Second)
		k.expectUnderWay(2)
	})
}

func TestAnInterruptIsDeclined(t *testing.T) {
	k := newKernel(t)
	id := k.send(opInterrupt, 0, 0)
	if got := k.answers()[id].status; got != gofuse.ENOSYS {
		t.Errorf("got %v", got)
	}
}
