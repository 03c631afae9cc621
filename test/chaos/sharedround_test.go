package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/lab"
)

const (
	// These kinds of fault leave a node's mounts alive and silent, or end them.
	freeze, cut        = string(lab.Freeze), string(lab.Cut)
	powerLoss, fuseEnd = string(lab.Kill), "kill every ceph-fuse"
	activeMDS          = "the active MDS"
)

// plan is one round: a node holds the lock of every volume, suffers a fault, and is fenced.
type plan struct {
	// beside, which may be nil, hits Ceph or a controller at about the time of the fences.
	node, beside *fault
	// ways has one for each volume.
	ways []way
	// curesEarly brings the node back as soon as the fences are confirmed, to race the survivors.
	curesEarly bool
	// withoutTeardown keeps the node from ending its fenced mounts, so that Ceph alone must stop them.
	withoutTeardown bool
}

func (p plan) String() string {
	text := p.node.kind + " " + p.node.target
	if p.beside != nil {
		text += ", " + p.beside.kind + " " + p.beside.target
	}
	return text
}

func (p plan) failsOver() bool { return p.beside != nil && p.beside.target == activeMDS }

func nothing(context.Context) error { return nil }

func unharmed(node string) *fault {
	return &fault{kind: "no harm to", target: node, inject: nothing, cure: nothing}
}

// plans deals rounds without end, from two shuffled decks of faults.
func (r *sharedRun) plans() iter.Seq[plan] {
	return func(yield func(plan) bool) {
		if *fences == 0 && !yield(r.shortPlan()) {
			return
		}
		var nodeFaults, others []*fault
		for {
			p := plan{node: deal(r, &nodeFaults, r.nodeFaults), beside: deal(r, &others, r.otherFaults)}
			p.curesEarly, p.withoutTeardown = r.random.IntN(2) == 0, r.random.IntN(2) == 0
			ways := []way{byUnpublish, byUnpublish, byUnpublish, byUnpublish, byUnpublish, byRelease}
			if dies := p.node.kind == powerLoss || p.node.kind == fuseEnd; dies {
				ways = append(ways, byStagingAgain)
			} else if r.random.IntN(2) == 0 { // not always, as a failover waits for each silent mount
				ways = append(ways, spared, spared)
			}
			for range r.shares {
				p.ways = append(p.ways, pick(r.random, ways))
			}
			if !yield(p) {
				return
			}
		}
	}
}

// shortPlan is for CI: one mount of a silent node is fenced and one is not, while a controller dies.
func (r *sharedRun) shortPlan() plan {
	node := pick(r.random, []*fault{r.labFault(lab.Freeze, lab.Thaw, node1), r.labFault(lab.Cut, lab.Heal, node1)})
	return plan{node: node, beside: r.crashMidFence(), ways: []way{byUnpublish, spared}, withoutTeardown: true}
}

func deal(r *sharedRun, deck *[]*fault, refill func() []*fault) *fault {
	if len(*deck) == 0 {
		*deck = refill()
	}
	i := r.random.IntN(len(*deck))
	dealt := (*deck)[i]
	*deck = slices.Delete(*deck, i, i+1)
	return dealt
}

func (r *sharedRun) nodeFaults() []*fault {
	node := func() string { return pick(r.random, r.NodeNames()) }
	plugin := r.labFault(lab.Kill, lab.Restart, node())
	plugin.kind = "kill the plugin of"
	plugin.inject = func(ctx context.Context) error { return r.StopDriver(ctx, plugin.target) }
	deck := []*fault{
		r.labFault(lab.Freeze, lab.Thaw, node()), r.labFault(lab.Freeze, lab.Thaw, node()),
		r.labFault(lab.Cut, lab.Heal, node()), r.labFault(lab.Cut, lab.Heal, node()),
		r.labFault(lab.Kill, lab.Restart, node()), plugin, unharmed(node()),
	}
	if r.Lab.Options.Mounter == lab.Fuse {
		deck = append(deck, r.killCephFuse(node()))
	}
	return deck
}

// killCephFuse kills the mappers, and each takes its ceph-fuse with it.
func (r *sharedRun) killCephFuse(node string) *fault {
	return &fault{kind: fuseEnd, target: node, cure: nothing, inject: func(ctx context.Context) error {
		mappers, err := r.Node(node).Mappers(ctx)
		for _, mapper := range mappers {
			err = errors.Join(err, r.Node(node).Kill(ctx, mapper))
		}
		return err
	}}
}

func (r *sharedRun) otherFaults() []*fault {
	apply := func(kind lab.FaultKind) func(context.Context, string) error {
		return func(ctx context.Context, server string) error { return r.Fault(ctx, kind, server) }
	}
	fail := func(ctx context.Context, server string) error {
		_, err := r.Output(ctx, "ceph", "mds", "fail", strings.TrimPrefix(server, "mds-"))
		return err
	}
	controller := r.labFault(lab.Kill, lab.Restart, pick(r.random, r.ControllerNames()))
	controller.kind = "power off"
	manager := r.labFault(lab.Kill, lab.Restart, lab.Manager)
	manager.kind = "restart"
	return []*fault{
		nil, nil, nil, nil, r.crashMidFence(), r.crashMidFence(), r.crashMidFence(), controller, manager,
		r.failOver("SIGKILL", apply(lab.Kill), lab.Restart),
		r.failOver("SIGSTOP", apply(lab.Freeze), lab.Thaw),
		r.failOver("ceph mds fail", fail, lab.Thaw),
	}
}

func (r *sharedRun) crashMidFence() *fault {
	failpoints := []string{"unpublish.revoking", "fence.noted", "fence.blocklisted", "fence.unlocked"}
	f := r.crash(pick(r.random, r.ControllerNames()), pick(r.random, failpoints))
	f.length = 3 * time.Second
	return f
}

// failOver hits the active MDS, and cures it only once the standby has taken over.
func (r *sharedRun) failOver(kind string, injure func(context.Context, string) error, cure lab.FaultKind) *fault {
	var server string
	return &fault{
		kind: kind, target: activeMDS,
		inject: func(ctx context.Context) (err error) {
			if server, err = r.ActiveMDS(ctx); err != nil {
				return err
			}
			return injure(ctx, server)
		},
		cure: func(ctx context.Context) error {
			for ; ; r.sleep(time.Second) {
				if active, err := r.activeServer(); err != nil || active != "" && active != server || ctx.Err() != nil {
					return cmp.Or(err, r.Fault(ctx, cure, server))
				}
				standby := slices.DeleteFunc(r.MDSNames(), func(name string) bool { return name == server })[0]
				if err := r.ReviveMDS(ctx, standby); err != nil {
					return err
				}
			}
		},
	}
}

// activeServer returns the name of the active MDS, or "". Unlike ActiveMDS it starts no program, so it can be polled.
func (r *sharedRun) activeServer() (string, error) {
	type server struct{ Name, State string }
	type filesystem struct {
		MDSMap struct{ Info map[string]server }
	}
	dump, err := query[struct{ Filesystems []filesystem }](r.admin, "fs dump")
	for _, fs := range dump.Filesystems {
		for _, each := range fs.MDSMap.Info {
			if each.State == "up:active" {
				return "mds-" + each.Name, err
			}
		}
	}
	return "", err
}

func (r *sharedRun) play(p plan) {
	var bouts []*bout
	for i, s := range r.shares {
		bouts = append(bouts, newBout(s, p, p.ways[i]))
	}
	r.bouts = append(r.bouts, bouts...)
	if sideBySide(bouts, (*bout).begin); r.ctx.Err() != nil {
		return
	}
	r.fail(" faults", leaveOut(r.Env, p.withoutTeardown, "teardown"))
	r.sleep(between(r.random, 0, 4*writePause))

	// The node's fault lasts for as long as the fences take.
	node, delay := *p.node, between(r.random, 0, time.Second)
	var beside sync.WaitGroup
	node.inject = func(ctx context.Context) error {
		if err := p.node.inject(ctx); err != nil {
			return err
		}
		if p.beside != nil {
			beside.Go(func() { r.suffer(p.beside) })
			r.sleep(delay)
		}
		sideBySide(bouts, (*bout).fence)
		return nil
	}
	r.suffer(&node)
	beside.Wait()
	sideBySide(bouts, (*bout).end)
	r.fail(" audit", r.checkListed(bouts))
}

// checkListed requires an entry that lasts for each client that was fenced.
func (r *sharedRun) checkListed(bouts []*bout) error {
	blocklist, err := r.admin.blocklist()
	for _, b := range bouts {
		if b.way.isForced() && !lasts(blocklist[b.holder.address]) && r.ctx.Err() == nil {
			err = errors.Join(err, fmt.Errorf("%w: %s, client %s", errUnfenced, b.holder.lane(), b.holder.address))
		}
	}
	return err
}
