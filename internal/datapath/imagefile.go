package datapath

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
)

const (
	imageNode = fuse.FUSE_ROOT_ID + 1
	// The loop device takes the filesystem's block size as its unit of discard.
	blockSize       = 4096
	maxLoggedErrors = 10
)

// imageFile is a FUSE filesystem that has one file: the image. Its reads and writes are in fuseLoop.
type imageFile struct {
	fuse.RawFileSystem
	dir    fuseDir
	disk   *rbd.Disk
	noTrim bool
	flow   flow
	fenced atomic.Bool
	errors atomic.Int64
}

// do runs one request. After a fence it runs none, even if the blocklist entry should go.
func (f *imageFile) do(name string, request func() error) fuse.Status {
	if f.fenced.Load() {
		return fuse.EIO
	}
	if err := request(); err != nil {
		return f.failed(name, err)
	}
	return fuse.OK
}

func (f *imageFile) failed(name string, err error) fuse.Status {
	if f.errors.Add(1) <= maxLoggedErrors {
		slog.Error("I/O failed", "request", name, "error", err)
	}
	if errors.Is(err, ceph.Blocklisted) && !f.fenced.Swap(true) {
		_ = f.dir.mark(fencedMark) // the plugin asks Ceph too
	}
	return fuse.EIO
}

func (f *imageFile) attributes(node uint64, out *fuse.Attr) fuse.Status {
	*out = fuse.Attr{Ino: node, Nlink: 1, Mode: syscall.S_IFDIR | 0o700, Blksize: blockSize}
	if node != imageNode {
		return fuse.OK
	}
	out.Mode = syscall.S_IFREG | 0o600
	return f.do("size", func() (err error) {
		out.Size, err = f.disk.Size()
		return err
	})
}

func (f *imageFile) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if name != f.dir.name() {
		return fuse.ENOENT
	}
	out.NodeId = imageNode
	out.SetEntryTimeout(ceph.BlocklistDuration) // the file never goes
	return f.attributes(imageNode, &out.Attr)
}

func (f *imageFile) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return f.attributes(in.NodeId, &out.Attr)
}

func (f *imageFile) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: blockSize, Frsize: blockSize, NameLen: 255}
	return fuse.OK
}

func (f *imageFile) Open(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_PARALLEL_DIRECT_WRITES | fuse.FOPEN_NOFLUSH
	return fuse.OK
}

func (f *imageFile) Fsync(<-chan struct{}, *fuse.FsyncIn) fuse.Status {
	return f.do("flush", f.disk.Flush)
}

// Fallocate is how the loop device discards and writes zeroes. It expects zeroes of both.
func (f *imageFile) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	if f.noTrim || in.Mode&(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) == 0 {
		return fuse.ENOTSUP
	}
	f.flow.admitWrite(0)
	return f.do("discard", func() error { return f.disk.Zero(in.Offset, in.Length) })
}
