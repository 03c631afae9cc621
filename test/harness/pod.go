package harness

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
)

// SlotSize is the most that a slot holds. Data for a slot is a multiple of 4096 bytes.
const SlotSize = MiB

// Pod uses a volume on a node. It keeps data in numbered slots: files in a
// filesystem, and ranges of a block volume. Its I/O passes the page cache by.
type Pod struct {
	Volume *Volume
	Node   *lab.Node
	Name   string
	// Path is the target path.
	Path string
}

// Attach publishes and stages the volume on a node, and gives it to a pod named "pod".
func (v *Volume) Attach(node string) *Pod {
	v.t.Helper()
	Must(v.t, v.Publish(node))
	Must(v.t, v.Stage(node))
	Must(v.t, v.NodePublish(node, "pod"))
	return v.Pod(node, "pod")
}

// Pod returns a pod, whether or not it has the volume.
func (v *Volume) Pod(node, name string) *Pod {
	return &Pod{Volume: v, Node: v.env.Node(node), Name: name, Path: v.TargetPath(node, name)}
}

// Detach is the clean opposite of Attach.
func (p *Pod) Detach() {
	v := p.Volume
	v.t.Helper()
	Must(v.t, v.NodeUnpublish(p.Node.Name, p.Name))
	Must(v.t, v.Unstage(p.Node.Name))
	Must(v.t, v.Unpublish(p.Node.Name))
}

// Open opens what holds a slot with O_DIRECT, and returns the slot's offset in it.
func (p *Pod) Open(slot, flags int) (*agent.File, int64, error) {
	path, offset := p.Path, int64(slot)*SlotSize
	if p.Volume.Capability.GetBlock() == nil {
		path, offset = filepath.Join(p.Path, "slot-"+strconv.Itoa(slot)), 0
	} else {
		flags &^= os.O_CREATE
	}
	file, err := p.Node.Open(Context(p.Volume.t), path, flags|syscall.O_DIRECT)
	return file, offset, err
}

// Write writes a slot and fsyncs it.
func (p *Pod) Write(slot int, data []byte) error {
	file, offset, err := p.Open(slot, os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	ctx := Context(p.Volume.t)
	if _, err = file.WriteAt(ctx, data, offset); err == nil {
		err = file.Sync(ctx)
	}
	return errors.Join(err, file.Close(ctx))
}

// Read reads that many bytes of a slot.
func (p *Pod) Read(slot, size int) ([]byte, error) {
	file, offset, err := p.Open(slot, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	ctx, data := Context(p.Volume.t), make([]byte, size)
	_, err = file.ReadAt(ctx, data, offset)
	return data, errors.Join(err, file.Close(ctx))
}

// Fill writes random data to a slot and returns it.
func (p *Pod) Fill(slot int) []byte {
	p.Volume.t.Helper()
	data := Random(64 << 10)
	Must(p.Volume.t, p.Write(slot, data))
	return data
}

// Want ends the test unless a slot holds that data.
func (p *Pod) Want(slot int, want []byte) {
	t := p.Volume.t
	t.Helper()
	got, err := p.Read(slot, len(want))
	Must(t, err)
	if !bytes.Equal(got, want) {
		t.Fatalf("slot %d of %s on %s starts with %x, want %x", slot, p.Volume.Image(), p.Node.Name, got[:16], want[:16])
	}
}

// Expand calls NodeExpandVolume.
func (p *Pod) Expand(size int64) error {
	v := p.Volume
	_, err := v.env.NodeService(p.Node.Name).NodeExpandVolume(Context(v.t), &csi.NodeExpandVolumeRequest{
		VolumeId: v.ID(), VolumePath: p.Path, StagingTargetPath: v.StagingPath(p.Node.Name), CapacityRange: &csi.CapacityRange{RequiredBytes: size},
	})
	return err
}

// Size returns the bytes in all, as NodeGetVolumeStats reports them.
func (p *Pod) Size() int64 {
	v := p.Volume
	v.t.Helper()
	stats, err := v.env.NodeService(p.Node.Name).NodeGetVolumeStats(Context(v.t), &csi.NodeGetVolumeStatsRequest{VolumeId: v.ID(), VolumePath: p.Path})
	Must(v.t, err)
	return stats.GetUsage()[0].GetTotal()
}
