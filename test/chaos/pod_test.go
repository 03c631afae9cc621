package chaos

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
)

const (
	writePause = 100 * time.Millisecond
	// A pod that has lost its volume writes on until it gets an error, or for this many turns.
	zombieTurns = 10 * slots
)

// signal is an event that happens at most once.
type signal struct {
	once sync.Once
	done chan struct{}
}

func newSignal() *signal        { return &signal{done: make(chan struct{})} }
func (s *signal) fire()         { s.once.Do(func() { close(s.done) }) }
func (s *signal) isFired() bool { return isClosed(s.done) }

// pod is one stay of a volume on a node: it stages, reads and writes until it is stopped or fails, and unstages.
type pod struct {
	*tenant
	number     uint32
	node       *lab.Node
	capability *csi.VolumeCapability
	began      time.Time

	// settled fires at the first acknowledged write, or when there will be none.
	settled, stopped, failed, gone *signal
	// doomed fires before any call that may take the volume away, and evicted after one has.
	doomed, evicted *signal

	// These belong to the pod until it is gone.
	accesses     []access
	address      entity.Address
	failedStages int
	ended        time.Time
	files        [slots]*agent.File
	// forced belongs to the tenant: the pod was still writing when its volume was taken.
	forced bool
}

// newPod adds a pod to the volume's history.
func (t *tenant) newPod(node string) *pod {
	p := t.podOn(node)
	t.pods = append(t.pods, p)
	return p
}

func (t *tenant) podOn(node string) *pod {
	return &pod{
		tenant: t, number: uint32(len(t.pods) + 1), node: t.Node(node), capability: t.capability, began: time.Now(),
		settled: newSignal(), stopped: newSignal(), failed: newSignal(), gone: newSignal(), doomed: newSignal(), evicted: newSignal(),
	}
}

func (p *pod) lane() string        { return p.name + " on " + p.node.Name }
func (p *pod) stagingPath() string { return filepath.Join(p.node.Scratch, p.name+"-staging") }
func (p *pod) targetPath() string  { return filepath.Join(p.node.Scratch, p.name+"-pod") }

func (p *pod) live() {
	defer p.gone.fire()
	if p.attach() {
		end := p.timeline.begin(p.lane(), "pod", fmt.Sprintf("pod %d, client %s", p.number, p.address))
		err := p.work()
		if end(err); err != nil {
			p.blame(err)
			p.failed.fire()
		}
	}
	p.settled.fire()
	p.detach()
	p.ended = time.Now()
}

// attach tries until the pod has its volume or is no longer wanted.
func (p *pod) attach() bool {
	for !p.stopped.isFired() && !p.evicted.isFired() && p.ctx.Err() == nil {
		if p.call(p.lane(), "NodeStage and NodePublish", p.stage) == nil {
			return true
		}
		p.failedStages++
		p.await(p.evicted.done, 500*time.Millisecond)
	}
	return false
}

func (p *pod) stage(ctx context.Context) error {
	service := p.NodeService(p.node.Name)
	_, err := service.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{VolumeId: p.id, StagingTargetPath: p.stagingPath(), VolumeCapability: p.capability})
	if err != nil {
		return err
	}
	if p.evicted.isFired() {
		p.fail(p.lane(), p.checkShutOut())
	}
	_, err = service.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: p.id, StagingTargetPath: p.stagingPath(), TargetPath: p.targetPath(), VolumeCapability: p.capability,
	})
	if err != nil {
		return err
	}
	rec, err := p.records.recordOf(p.imageID)
	if err != nil {
		return err
	}
	if holder := rec.Holder(p.node.Name, p.id); holder != nil && holder.Client != nil {
		p.address = holder.Client.Address
	}
	return nil
}

// checkShutOut is for a staging that succeeded after the volume was taken: its client must be fenced.
func (p *pod) checkShutOut() error {
	watchers, err := p.admin.unfencedWatchers(p.imageID)
	host := fmt.Sprintf("10.0.0.%d", 101+slices.Index(p.NodeNames(), p.node.Name))
	if i := slices.IndexFunc(watchers, func(a entity.Address) bool { return a.Host() == host }); i >= 0 {
		return fmt.Errorf("%w: %s", errUnfenced, watchers[i])
	}
	return err
}

// work reads every slot, then writes each in turn, having read it again.
func (p *pod) work() error {
	for slot := range slots {
		if err := errors.Join(p.open(slot), p.read(slot)); err != nil {
			return err
		}
	}
	for turn, left := 0, zombieTurns; left > 0; turn++ {
		if err := p.write(turn); err != nil {
			return err
		}
		p.settled.fire()
		stopped := p.await(p.stopped.done, writePause)
		if err := p.read((turn + 1) % slots); err != nil || stopped {
			return err
		}
		if p.evicted.isFired() {
			left--
		}
	}
	return nil
}

func (p *pod) open(slot int) (err error) {
	path, flags := p.targetPath(), os.O_RDWR|syscall.O_DIRECT
	if p.capability.GetBlock() == nil {
		path, flags = filepath.Join(path, fmt.Sprint("slot-", slot)), flags|os.O_CREATE
	}
	p.files[slot], err = p.node.Open(p.ctx, path, flags)
	return err
}

func (p *pod) offset(slot int) int64 {
	if p.capability.GetBlock() == nil {
		return 0
	}
	return int64(slot) * slotStride
}

func (p *pod) read(slot int) error {
	if p.files[slot] == nil {
		return os.ErrClosed
	}
	block := make([]byte, blockSize)
	n, err := p.files[slot].ReadAt(p.ctx, block, p.offset(slot))
	if newFile := n == 0 && errors.Is(err, io.EOF) && p.capability.GetBlock() == nil; err != nil && !newFile {
		return err
	}
	value, whole := stampOf(block)
	p.accesses = append(p.accesses, access{slot: slot, value: value, torn: !whole})
	return nil
}

func (p *pod) stampFor(turn int) stamp {
	return stamp{volume: p.index, pod: p.number, serial: uint32(turn + 1), slot: uint32(turn % slots)}
}

func (p *pod) write(turn int) error {
	slot, value := turn%slots, p.stampFor(turn)
	began := p.tick()
	_, err := p.files[slot].WriteAt(p.ctx, value.block(), p.offset(slot))
	if err == nil {
		err = p.files[slot].Sync(p.ctx)
	}
	p.accesses = append(p.accesses, access{
		slot: slot, value: value, write: true, acked: err == nil, began: began, ended: p.tick(),
	})
	if err == nil {
		p.hasData.Store(true)
		p.acks.Add(1)
	}
	return err
}

// blame fails the run if a pod gets an error that neither a call nor a fault of its own node accounts for.
func (p *pod) blame(err error) {
	if !p.doomed.isFired() && !p.excused(time.Now()) && p.ctx.Err() == nil {
		p.fail(p.lane(), fmt.Errorf("%w: pod %d, client %s: %w", errBystander, p.number, p.address, err))
	}
}

func (p *pod) excused(until time.Time) bool {
	return p.anyFault(p.began, until, func(f *fault) bool { return f.fatal && (f.target == p.node.Name || f.target == p.lane()) })
}

func (p *pod) detach() {
	for _, file := range p.files {
		if file != nil {
			_ = file.Close(p.ctx) // it fails after a fence or a reboot
		}
	}
	p.insist(p.lane(), "NodeUnpublish and NodeUnstage", func(ctx context.Context) error {
		service := p.NodeService(p.node.Name)
		_, err := service.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: p.id, TargetPath: p.targetPath()})
		if err == nil {
			_, err = service.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: p.id, StagingTargetPath: p.stagingPath()})
		}
		return err
	})
}
