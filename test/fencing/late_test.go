package fencing

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
	"github.com/palisade-csi/palisade/test/harness"
)

// Two nodes make the six calls in a shuffled order. A model says what each must answer, and who may write afterwards.
func TestLateAndRepeatedCallsInAnyOrder(t *testing.T) {
	t.Parallel()
	for seed, form := range []string{block, ext4} {
		t.Run(form, func(t *testing.T) {
			takeTurn(t)
			random := rand.New(rand.NewPCG(uint64(seed), 1))
			m := &model{t: t, v: create(t, form), nodes: []*modelNode{{name: steadyA}, {name: steadyB}}}
			for range 90 {
				node, call := m.nodes[random.IntN(2)], callName(random.IntN(int(callCount)))
				if random.IntN(2) == 0 {
					node, call = m.nextTowardsAWriter(node)
				}
				m.call(node, call)
				m.checkWriters()
			}
			for _, node := range m.nodes {
				m.closePod(node)
			}
			if m.written == 0 || m.failed == 0 {
				t.Fatalf("the order had %d writes of a holder and %d of a fenced pod, want some of each", m.written, m.failed)
			}
		})
	}
}

type callName int

const (
	publish callName = iota
	stage
	nodePublish
	nodeUnpublish
	unstage
	unpublish
	callCount
)

func (c callName) String() string {
	return [...]string{"publish", "stage", "nodePublish", "nodeUnpublish", "unstage", "unpublish"}[c]
}

type model struct {
	t       *testing.T
	v       *harness.Volume
	nodes   []*modelNode
	holder  *modelNode
	data    []byte
	history []string

	written, failed int
}

type modelNode struct {
	name           string
	staged, fenced bool
	// pod is what a running pod has open. It stays on its mapping for good, so a fence is the end of it.
	pod       *agent.File
	podFenced bool
}

func (m *model) nextTowardsAWriter(fallback *modelNode) (*modelNode, callName) {
	switch holder := m.holder; {
	case holder == nil:
		return fallback, publish
	case !holder.staged:
		return holder, stage
	default:
		return holder, nodePublish
	}
}

func (m *model) call(node *modelNode, call callName) {
	m.history = append(m.history, fmt.Sprintf("%s(%s)", call, node.name))
	holds := m.holder == node
	switch call {
	case publish:
		if m.answer(m.v.Publish(node.name), holds || m.holder == nil) {
			m.holder = node
		}
	case stage:
		if m.answer(m.v.Stage(node.name), holds) {
			node.staged, node.fenced = true, false
		}
	case nodePublish:
		if m.answer(m.v.NodePublish(node.name, "pod"), holds && node.staged) {
			m.closePod(node)
			var err error
			node.pod, _, err = m.v.Pod(node.name, "pod").Open(0, os.O_RDWR|os.O_CREATE)
			harness.Must(m.t, err)
			node.fenced, node.podFenced = false, false
		}
	case nodeUnpublish:
		m.closePod(node)
		m.answer(m.v.NodeUnpublish(node.name, "pod"), true)
	case unstage:
		if m.answer(m.v.Unstage(node.name), node.pod == nil || node.podFenced) {
			node.staged, node.fenced = false, false
		}
	default:
		if m.answer(m.v.Unpublish(node.name), true); holds {
			m.holder, node.fenced, node.podFenced = nil, node.staged, true
		}
	}
}

// answer checks that a call succeeded if it was allowed, and was refused if not.
func (m *model) answer(err error, allowed bool) bool {
	want := codes.FailedPrecondition
	if allowed {
		want = codes.OK
	}
	if status.Code(err) != want {
		m.t.Fatalf("got %v, want %s, for the last of %v", err, want, m.history)
	}
	return allowed
}

func (m *model) closePod(node *modelNode) {
	if node.pod != nil {
		_ = node.pod.Close(harness.Context(m.t)) // a fenced pod's may fail
		node.pod = nil
	}
}

// checkWriters has every pod write. The holder's finds the last write that succeeded, and the others fail.
func (m *model) checkWriters() {
	ctx := harness.Context(m.t)
	for _, node := range m.nodes {
		if node.pod == nil {
			continue
		}
		if !node.podFenced && m.data != nil {
			found := make([]byte, pageSize)
			if _, err := node.pod.ReadAt(ctx, found, 0); err != nil || !slices.Equal(found, m.data) {
				m.t.Fatalf("%s does not find the last write (error: %v) after %v", node.name, err, m.history)
			}
		}
		page := harness.Random(pageSize)
		_, err := node.pod.WriteAt(ctx, page, 0)
		if err == nil {
			err = node.pod.Sync(ctx)
		}
		switch {
		case node.podFenced != (err != nil):
			m.t.Fatalf("the write on %s (fenced: %t) returned %v after %v", node.name, node.podFenced, err, m.history)
		case err == nil:
			m.data = page
			m.written++
		default:
			m.failed++
		}
	}
}

// An unpublish stalls, another controller finishes it, and the same node gets the volume again.
func TestStalledUnpublishSparesTheNextMapping(t *testing.T) {
	t.Parallel()
	for _, point := range fencePoints {
		t.Run(point, func(t *testing.T) {
			takeTurn(t)
			slow, old := startController(t, lab.Driver{}), use(t, create(t, block), steadyA)
			reached, resume := env.PauseAt(t, slow, point)
			late := inBackground(func() error { return old.Via(slow).Unpublish(steadyA) })
			reached()

			next := use(t, old.Volume, steadyA)
			wantFenced(t, old.Volume, old.client)
			resume()
			harness.Must(t, <-late)
			wantHolders(t, old.Volume, steadyA+":granted")
			next.wantWorking(t)
		})
	}
}

// A node stalls while it stages a blank volume, and goes on when another node has put data on it.
func TestStalledStageNeverTouchesTheNextHoldersData(t *testing.T) {
	node := borrowNode(t)
	for _, point := range []string{"stage.begun", "stage.client", "stage.registered", "stage.mapped", "stage.formatting", "stage.formatted", "stage.used"} {
		t.Run(point, func(t *testing.T) {
			v := createBlank(t, ext4)
			harness.Must(t, v.Publish(node))
			reached, resume := env.PauseAt(t, node, point)
			late := inBackground(func() error { return v.Stage(node) })
			reached()

			harness.Must(t, v.Unpublish(node))
			next := use(t, v, steadyB)
			resume()
			err := <-late
			if err == nil {
				t.Fatal("the stalled node staged a volume that it had lost")
			}
			harness.WantCode(t, err, codes.FailedPrecondition, fmt.Sprintf("still being used by node %q", steadyB))
			wantHolders(t, v, steadyB+":granted")
			next.wantWorking(t)
			next.pod.Detach()
			wantNoLock(t, v)
			wantNothingLeft(t, v, node)
			v.Attach(node).Want(0, next.data)
		})
	}
}
