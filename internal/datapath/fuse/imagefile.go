package fuse

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/datapath/daemon"
)

const (
	imageNode = gofuse.FUSE_ROOT_ID + 1
	// The loop device takes the filesystem's block size as its unit of discard.
	blockSize       = 4096
	maxLoggedErrors = 10
)

// imageFile is a FUSE filesystem that has one file: the image. Its reads and writes are in loop.
type imageFile struct {
	gofuse.RawFileSystem
	dir              mappingDir
	disk             *rbd.Disk
	noTrim, readOnly bool
	flow             flow
	fenced           atomic.Bool
	errors           atomic.Int64
}

// do runs one request. After a fence it runs none, even if the blocklist entry should go.
func (f *imageFile) do(name string, request func() error) gofuse.Status {
	if f.fenced.Load() {
		return gofuse.EIO
	}
	if err := request(); err != nil {
		return f.failed(name, err)
	}
	return gofuse.OK
}

func (f *imageFile) failed(name string, err error) gofuse.Status {
	count := f.errors.Add(1)
	if count <= maxLoggedErrors {
		slog.Error("I/O failed", "request", name, "error", err)
	}
	if errors.Is(err, ceph.Blocklisted) {
		wasFenced := f.fenced.Swap(true)
		if !wasFenced {
			_ = f.dir.Mark(daemon.FencedMark) // without the mark, the plugin still learns of the fence from Ceph
		}
	}
	return gofuse.EIO
}

func (f *imageFile) attributes(node uint64, out *gofuse.Attr) gofuse.Status {
	*out = gofuse.Attr{Ino: node, Nlink: 1, Mode: syscall.S_IFDIR | 0o700, Blksize: blockSize}
	if node != imageNode {
		return gofuse.OK
	}
	out.Mode = syscall.S_IFREG | 0o600
	return f.do("size", func() (err error) {
		out.Size, err = f.disk.Size()
		return err
	})
}

func (f *imageFile) Lookup(_ <-chan struct{}, _ *gofuse.InHeader, name string, out *gofuse.EntryOut) gofuse.Status {
	if name != f.dir.Name() {
		return gofuse.ENOENT
	}
	out.NodeId = imageNode
	out.SetEntryTimeout(ceph.BlocklistDuration) // the file never goes
	return f.attributes(imageNode, &out.Attr)
}

func (f *imageFile) GetAttr(_ <-chan struct{}, in *gofuse.GetAttrIn, out *gofuse.AttrOut) gofuse.Status {
	return f.attributes(in.NodeId, &out.Attr)
}

func (f *imageFile) StatFs(_ <-chan struct{}, _ *gofuse.InHeader, out *gofuse.StatfsOut) gofuse.Status {
	*out = gofuse.StatfsOut{Bsize: blockSize, Frsize: blockSize, NameLen: 255}
	return gofuse.OK
}

func (f *imageFile) Open(_ <-chan struct{}, _ *gofuse.OpenIn, out *gofuse.OpenOut) gofuse.Status {
	out.OpenFlags = gofuse.FOPEN_DIRECT_IO | gofuse.FOPEN_PARALLEL_DIRECT_WRITES | gofuse.FOPEN_NOFLUSH
	return gofuse.OK
}

func (f *imageFile) Fsync(<-chan struct{}, *gofuse.FsyncIn) gofuse.Status {
	return f.do("flush", f.disk.Flush)
}

// Fallocate is how the loop device discards and writes zeroes. It expects zeroes of both.
func (f *imageFile) Fallocate(_ <-chan struct{}, in *gofuse.FallocateIn) gofuse.Status {
	if f.noTrim || in.Mode&(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) == 0 {
		return gofuse.ENOTSUP
	}
	f.flow.admitWrite(0)
	return f.do("discard", func() error { return f.disk.Zero(in.Offset, in.Length) })
}
