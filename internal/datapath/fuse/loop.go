package fuse

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/volume"
)

// The requests of the FUSE protocol that the loop answers itself.
const (
	opRead      = 15
	opWrite     = 16
	opInit      = 26
	opInterrupt = 36
)

const (
	fuseType    = "fuse.palisade"
	maxTransfer = volume.MiB
	pageSize    = 4096
	// idleMillis is the quiet after which a mapper gives back its spare memory.
	idleMillis = 3000
	// batchSize bounds the requests that are started before ended ones are answered.
	batchSize = 32
)

// queue is rbd.Queue.
type queue interface {
	Read(tag, offset uint64, length int) error
	Write(tag, offset uint64, data, more []byte) error
	Collect(visit func(rbd.Transfer))
}

// loop moves reads and writes between the kernel and librbd on one thread, and hands all other requests to
// go-fuse. Go-fuse's own loop needs a thread for each request under way, and spends its time waking them.
type loop struct {
	file     *imageFile
	queue    queue
	protocol *gofuse.ProtocolServer
	// device is /dev/fuse. Ready is readable while the queue has something to collect.
	device, ready int
	// The next request is read into buffer. The data of held is in spare.
	buffer, spare []byte
	// held is the first half of a pair, which waits for the second.
	held transfer
	// seconds holds the second half of each pair that is under way, by the id of the first.
	seconds map[uint64]transfer
	// offLoop counts the requests that wait in goroutines of their own.
	offLoop sync.WaitGroup
}

func newLoop(file *imageFile, q queue, device, ready int) (*loop, error) {
	options := &gofuse.MountOptions{MaxWrite: maxTransfer, MaxBackground: 128, ExtraCapabilities: gofuse.CAP_ASYNC_DIO}
	buffer, bufferErr := newBuffer()
	spare, spareErr := newBuffer()
	return &loop{
		file: file, queue: q, protocol: gofuse.NewProtocolServer(file, options), device: device, ready: ready,
		buffer: buffer, spare: spare, seconds: map[uint64]transfer{},
	}, errors.Join(bufferErr, spareErr)
}

// mountLoop mounts the image's file, and returns the loop that is to serve it.
func mountLoop(file *imageFile, source string) (*loop, error) {
	q, queueErr := file.disk.NewQueue()
	device, deviceErr := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err := errors.Join(queueErr, deviceErr); err != nil {
		return nil, err
	}
	l, err := newLoop(file, q, device, q.Ready)
	if err != nil {
		return nil, err
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,max_read=%d",
		device, unix.S_IFDIR, unix.Geteuid(), unix.Getegid(), maxTransfer)
	return l, unix.Mount(source, file.dir.mountPoint(), fuseType, unix.MS_NOSUID|unix.MS_NODEV, options)
}

func newBuffer() ([]byte, error) {
	return unix.Mmap(-1, 0, maxTransfer+pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
}

// serve returns once the file is unmounted, and no request can still be started.
func (l *loop) serve() error {
	defer l.offLoop.Wait()
	watched := []unix.PollFd{
		{Fd: int32(l.ready), Events: unix.POLLIN},
		{Fd: int32(l.device), Events: unix.POLLIN},
	}
	for timeout := idleMillis; ; {
		switch count, err := unix.Poll(watched, timeout); {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case count == 0:
			_ = unix.Madvise(l.buffer, unix.MADV_DONTNEED)
			_ = unix.Madvise(l.spare, unix.MADV_DONTNEED)
			ceph.ReturnMemory()
			timeout = -1
			continue
		}
		timeout = idleMillis
		if watched[0].Revents != 0 {
			l.queue.Collect(l.finish)
		}
		if watched[1].Revents == 0 {
			continue
		}
		if err := l.receive(); errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ECONNABORTED) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read /dev/fuse: %w", err)
		}
	}
}

func (l *loop) receive() error {
	defer l.startHeld()
	for range batchSize {
		n, err := unix.Read(l.device, l.buffer)
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) || errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return err
		}
		l.dispatch(l.buffer[:n])
	}
	return nil
}

func view[T gofuse.InHeader | gofuse.ReadIn | gofuse.WriteIn](request []byte) *T {
	return (*T)(unsafe.Pointer(unsafe.SliceData(request)))
}

func (l *loop) dispatch(request []byte) {
	switch header := view[gofuse.InHeader](request); header.Opcode {
	case opRead, opWrite:
		l.accept(parseTransfer(request))
	case opInterrupt:
		l.reply(header.Unique, gofuse.ENOSYS, nil) // what was sent to Ceph cannot be cancelled
	case opInit:
		l.passToGoFuse(request)
	default:
		kept := bytes.Clone(request)
		l.offLoop.Go(func() { l.passToGoFuse(kept) })
	}
}

// An answer that cannot be written is for a request that the kernel has given up.
func (l *loop) reply(unique uint64, status gofuse.Status, payload []byte) {
	const size = unsafe.Sizeof(gofuse.OutHeader{})
	header := gofuse.OutHeader{Length: uint32(int(size) + len(payload)), Status: -int32(status), Unique: unique}
	_, _ = unix.Writev(l.device, [][]byte{(*[size]byte)(unsafe.Pointer(&header))[:], payload})
}

func (l *loop) passToGoFuse(request []byte) {
	answer := make([]byte, 2*pageSize)
	if n, status := l.protocol.HandleRequest([][]byte{request}, [][]byte{answer}); status != gofuse.OK {
		l.reply(view[gofuse.InHeader](request).Unique, status, nil)
	} else if n > 0 {
		_, _ = unix.Write(l.device, answer[:n])
	}
}
