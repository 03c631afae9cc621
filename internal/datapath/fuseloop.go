package datapath

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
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

// fuseLoop moves reads and writes between the kernel and librbd on one thread, and hands all other requests to
// go-fuse. Go-fuse's own loop needs a thread for each request under way, and spends its time waking them.
type fuseLoop struct {
	file     *imageFile
	queue    *rbd.Queue
	protocol *fuse.ProtocolServer
	device   int
	// The next request is read into buffer. The data of held is in spare.
	buffer, spare []byte
	held          transfer
	// seconds holds the second half of each pair that is under way, by the id of the first.
	seconds map[uint64]transfer
	// aside counts the requests that wait off the loop.
	aside sync.WaitGroup
}

func mountLoop(file *imageFile, source string) (*fuseLoop, error) {
	l := &fuseLoop{file: file, seconds: map[uint64]transfer{}, protocol: fuse.NewProtocolServer(file, &fuse.MountOptions{
		MaxWrite: maxTransfer, MaxBackground: 128, ExtraCapabilities: fuse.CAP_ASYNC_DIO,
	})}
	var queueErr, deviceErr, bufferErr, spareErr error
	l.queue, queueErr = file.disk.NewQueue()
	l.device, deviceErr = unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	l.buffer, bufferErr = newBuffer()
	l.spare, spareErr = newBuffer()
	err := errors.Join(queueErr, deviceErr, bufferErr, spareErr)
	if err == nil {
		err = unix.Mount(source, file.dir.mountPoint(), fuseType, unix.MS_NOSUID|unix.MS_NODEV,
			fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,max_read=%d", l.device, unix.S_IFDIR, unix.Geteuid(), unix.Getegid(), maxTransfer))
	}
	if err != nil {
		return nil, fmt.Errorf("mount the image's file: %w", err)
	}
	return l, nil
}

func newBuffer() ([]byte, error) {
	return unix.Mmap(-1, 0, maxTransfer+pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
}

// serve returns once the file is unmounted, and no request can still be started.
func (l *fuseLoop) serve() error {
	defer l.aside.Wait()
	watched := []unix.PollFd{{Fd: int32(l.queue.Ready), Events: unix.POLLIN}, {Fd: int32(l.device), Events: unix.POLLIN}}
	for timeout := idleMillis; ; {
		switch count, err := unix.Poll(watched, timeout); {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case count == 0:
			_, _ = unix.Madvise(l.buffer, unix.MADV_DONTNEED), unix.Madvise(l.spare, unix.MADV_DONTNEED)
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

func (l *fuseLoop) receive() error {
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

func view[T fuse.InHeader | fuse.ReadIn | fuse.WriteIn](request []byte) *T {
	return (*T)(unsafe.Pointer(unsafe.SliceData(request)))
}

func (l *fuseLoop) dispatch(request []byte) {
	switch header := view[fuse.InHeader](request); header.Opcode {
	case opRead, opWrite:
		l.accept(parseTransfer(request))
	case opInterrupt:
		l.reply(header.Unique, fuse.ENOSYS, nil) // what was sent to Ceph cannot be called back
	case opInit:
		l.handOver(request)
	default:
		kept := bytes.Clone(request)
		l.aside.Go(func() { l.handOver(kept) })
	}
}

// An answer that cannot be written is for a request that the kernel has given up.
func (l *fuseLoop) reply(unique uint64, status fuse.Status, payload []byte) {
	const size = unsafe.Sizeof(fuse.OutHeader{})
	header := fuse.OutHeader{Length: uint32(int(size) + len(payload)), Status: -int32(status), Unique: unique}
	_, _ = unix.Writev(l.device, [][]byte{(*[size]byte)(unsafe.Pointer(&header))[:], payload})
}

func (l *fuseLoop) handOver(request []byte) {
	answer := make([]byte, 2*pageSize)
	if n, status := l.protocol.HandleRequest([][]byte{request}, [][]byte{answer}); status != fuse.OK {
		l.reply(view[fuse.InHeader](request).Unique, status, nil)
	} else if n > 0 {
		_, _ = unix.Write(l.device, answer[:n])
	}
}
