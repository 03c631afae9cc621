package chaos

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/palisade-csi/palisade/internal/lab/agent"
	"github.com/palisade-csi/palisade/test/harness"
)

// The slots of a shared volume are files, and the holder that is to be fenced writes each in another way.
const (
	cachedSlot = iota // through the cache, and then fsync
	directSlot        // with O_DIRECT, and then fsync
	dirtySlot         // into the cache, with one fsync at the very end
	// newFile is no slot: the turn after theirs makes a file.
	newFile
	kindsOfWrite
)

// share is a CephFS volume that every node has mounted. Its tenant's pods are the turns that the mounts have had with
// the lock of one file, so the history of a block volume's holders and its check serve here too.
type share struct {
	*tenant
	// synchronous is set for a volume with the mount flag sync. All that its fenced mounts acknowledge must be there.
	synchronous bool
	// mounts has the present one of each node, and everMounted all that there were.
	mounts      map[string]*mount
	everMounted []*mount

	turnsMu sync.Mutex
	// fencedAt has the tick at which a turn's client was known to be fenced.
	fencedAt map[*pod]int64
	made     []*madeFile
}

// mount is one Ceph client, with the lock file open.
type mount struct {
	*pod
	lock *agent.File
	// lost is set for one that was fenced or evicted, and is still staged.
	lost bool
}

// madeFile is an attempt to make a file, write a block to it and fsync it.
type madeFile struct {
	name         string
	by           *pod
	began, ended int64
	acked        bool
	// missed is set if a survivor looked for it after its maker's fence, and did not find it.
	missed bool
}

func (r *sharedRun) addShare(t *testing.T, seed uint64) {
	index := uint32(len(r.shares) + 1)
	claim := harness.Claim{Name: harness.Name(fmt.Sprintf("shared-%02d", index))}.OnCephFS()
	synchronous := index%2 == 0
	if synchronous {
		claim.Capability = harness.Filesystem(harness.RWX, "", "sync")
	}
	added := &tenant{
		run: r.run, index: index, name: claim.Name, capability: claim.Capability,
		random: rand.New(rand.NewPCG(seed, uint64(index))),
	}
	harness.Must(t, added.create(harness.Context(t), claim))
	r.shares = append(r.shares, &share{
		tenant: added, synchronous: synchronous, mounts: map[string]*mount{}, fencedAt: map[*pod]int64{},
	})
}

// folder has the files that are made. Where the mount has gone it is missing, so none is made on the node's own disk.
func (p *pod) folder() string { return filepath.Join(p.targetPath(), "made") }

// mountOn returns the node's mount, which it makes if need be, or nil if the run is over.
func (s *share) mountOn(node string) *mount {
	if m := s.mounts[node]; m != nil {
		if !m.lost {
			return m
		}
		s.unmount(m)
	}
	m := &mount{pod: s.podOn(node)}
	if s.publish(node); !s.insist(m.lane(), "NodeStage and NodePublish", m.stage) {
		return nil
	}
	err := m.node.Mkdir(s.ctx, m.folder())
	if err == nil {
		m.lock, err = m.node.Open(s.ctx, filepath.Join(m.targetPath(), "lock"), os.O_RDWR|os.O_CREATE)
	}
	if s.fail(m.lane(), err); err != nil {
		return nil
	}
	s.mounts[node], s.everMounted = m, append(s.everMounted, m)
	return m
}

// drop closes the mount's lock file, and forgets the mount.
func (s *share) drop(m *mount) {
	_ = m.lock.Close(s.ctx) // it fails after a fence or a reboot
	delete(s.mounts, m.node.Name)
}

func (s *share) unmount(m *mount) {
	s.drop(m)
	m.detach()
	s.unpublish(m.node.Name)
}

// takeTurn waits for the lock.
func (s *share) takeTurn(m *mount) (*pod, error) {
	end := s.timeline.begin(m.lane(), "call", "wait for the lock")
	err := m.lock.Flock(s.ctx, syscall.LOCK_EX)
	if end(err); err != nil {
		return nil, err
	}
	s.turnsMu.Lock()
	defer s.turnsMu.Unlock()
	return s.newPod(m.node.Name), nil
}

// readAll opens and reads every slot. Only the holder that is to be fenced uses its cache.
func (p *pod) readAll(cached bool) (err error) {
	for slot := 0; slot < slots && err == nil; slot++ {
		flags := os.O_RDWR | os.O_CREATE
		if !cached || slot == directSlot {
			flags |= syscall.O_DIRECT
		}
		p.files[slot], err = p.node.Open(p.ctx, filepath.Join(p.targetPath(), fmt.Sprint("slot-", slot)), flags)
		if err == nil {
			err = p.read(slot)
		}
	}
	return err
}

func (p *pod) closeAll() (err error) {
	for _, file := range p.files {
		if file != nil {
			err = errors.Join(err, file.Close(p.ctx))
		}
	}
	return err
}

// scribble makes the nth write of a holder that is to be fenced.
func (s *share) scribble(p *pod, n int) error {
	kind := n % kindsOfWrite
	turn := n/kindsOfWrite*slots + kind
	switch kind {
	case dirtySlot:
		value, began := p.stampFor(turn), p.tick()
		_, err := p.files[kind].WriteAt(p.ctx, value.block(), 0)
		p.accesses = append(p.accesses, access{slot: kind, value: value, write: true, cached: err == nil, began: began})
		return err
	case newFile:
		file := &madeFile{name: fmt.Sprintf("%d-%d", p.number, n), by: p, began: p.tick()}
		s.turnsMu.Lock()
		s.made = append(s.made, file)
		s.turnsMu.Unlock()
		err := p.node.WriteFile(p.ctx, filepath.Join(p.folder(), file.name), make([]byte, blockSize))
		file.acked, file.ended = err == nil, p.tick()
		return err
	default:
		return p.write(turn)
	}
}

// syncDirty fsyncs the dirty slot at last. If that succeeds, its writes count as acknowledged.
func (p *pod) syncDirty() error {
	err := p.files[dirtySlot].Sync(p.ctx)
	for i, a := range p.accesses {
		if a.cached && err == nil {
			p.accesses[i].acked, p.accesses[i].ended = true, p.tick()
		}
	}
	return err
}

// lookForLastFile has a survivor look for the one file that a fenced holder may have had under way.
func (s *share) lookForLastFile(survivor *mount, fenced *pod) error {
	s.turnsMu.Lock()
	var last *madeFile
	for _, file := range s.made {
		if file.by == fenced && file.began < s.fencedAt[fenced] {
			last = file
		}
	}
	s.turnsMu.Unlock()
	_, err := survivor.node.Stat(s.ctx, filepath.Join(survivor.folder(), last.name))
	if last.missed = errors.Is(err, syscall.ENOENT); last.missed {
		return nil
	}
	return err
}
