package staging

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	node, handle                = "node-1", "handle"
	address      entity.Address = "10.0.0.1:0/1"
)

var (
	writer      = volume.Access{Mode: volume.SingleNodeWriter}
	reader      = volume.Access{Mode: volume.MultiNodeReader, ReadOnly: true}
	blockWriter = volume.Access{Mode: volume.SingleNodeWriter, Block: true}
	blockReader = volume.Access{Mode: volume.MultiNodeReader, Block: true, ReadOnly: true}

	errInjected = errors.New("injected failure")
)

// records is a volume in Ceph that only these users have open.
type records struct {
	fencing.Volume
	stored string
	users  []entity.User
}

func (r *records) Load() (*record.Record, error) { return record.Decode(r.stored) }

func (r *records) Save(rec *record.Record) (err error) {
	r.stored, err = rec.Encode()
	return err
}

func (r *records) Users() ([]entity.User, error) { return r.users, nil }

func (*records) Identify([]entity.User) ([]record.ForeignClient, error) { return nil, nil }

// fakeNode is a machine with one volume. It fails the test at any I/O that the record does not allow.
type fakeNode struct {
	t      *testing.T
	access volume.Access
	ceph   records

	// The step of number failAt fails, counting from 1, and so does each step that is named failing.
	failAt  int
	failing string
	// before runs at the start of each step.
	before func(step string)
	steps  []string

	hasData, closesUncleanly        bool
	mapped, mounted, limited        bool
	remembered, staged              bool
	saved                           Client
	mappingHealth, filesystemHealth volume.Health
}

func newNode(t *testing.T, access volume.Access, content volume.Content) *fakeNode {
	t.Helper()
	n := &fakeNode{t: t, access: access, before: func(string) {}}
	rec := record.New(volume.Spec{Pool: "rbd", Image: "image"}, content, "0")
	_, err := rec.Grant(record.Request{Node: node, Handle: handle, Access: access}, time.Now())
	n.must(errors.Join(err, n.ceph.Save(rec)))
	return n
}

func (n *fakeNode) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

// volume returns the stack as a new call builds it from the node's state.
func (n *fakeNode) volume() *Volume {
	return &Volume{
		Name: "rbd/image", MappingName: "mapping", Access: n.access, Client: n.saved, Unfinished: !n.staged,
		Fencer: &fencing.Fencer{}, Ceph: n, State: n, Mapping: n, BlockDevice: n, Limits: n,
		Filesystem: fakeFilesystem{n},
	}
}

func (n *fakeNode) record() *record.Record {
	rec, err := n.ceph.Load()
	n.must(err)
	return rec
}

func (n *fakeNode) change(change func(*record.Record)) {
	rec := n.record()
	change(rec)
	n.must(n.ceph.Save(rec))
}

func (n *fakeNode) did(step string) bool { return slices.Contains(n.steps, step) }

// step takes a step, and has its effect unless it is to fail.
func (n *fakeNode) step(name string, effect func()) error {
	n.before(name)
	n.steps = append(n.steps, name)
	if len(n.steps) == n.failAt || name == n.failing {
		return errInjected
	}
	if effect != nil {
		effect()
	}
	return nil
}

func (n *fakeNode) write(name string, content volume.Content, effect func()) error {
	if rec := n.record(); !n.mapped || !rec.Registered(address) || rec.Content != content {
		n.t.Errorf("%s after %q, with the record %s", name, n.steps, n.ceph.stored)
	}
	return n.step(name, effect)
}

func (n *fakeNode) WithinDeadline(work func(fencing.Volume) error) error { return n.Regardless(work) }

func (n *fakeNode) Regardless(work func(fencing.Volume) error) error {
	if err := n.step("ceph", nil); err != nil {
		return err
	}
	return work(&n.ceph)
}

func (n *fakeNode) Load() (*record.Record, error) { return n.record(), n.step("ceph", nil) }
func (n *fakeNode) Explain(failure error) error   { return fmt.Errorf("explained: %w", failure) }
func (n *fakeNode) Step(string)                   {}

func (n *fakeNode) SaveClient(client Client) error {
	return n.step("save", func() { n.saved, n.remembered = client, true })
}

func (n *fakeNode) SaveStaged() error { return n.step("save", func() { n.staged = true }) }

func (n *fakeNode) Forget() error {
	return n.step("forget", func() { n.saved, n.remembered, n.staged = Client{}, false, false })
}

func (n *fakeNode) Plan() (fencing.Staging, error) {
	replay := n.record().Holder(node, handle).Replaying
	plan := fencing.Staging{Node: node, Handle: handle, Boot: record.Boot{ID: "1"}, Kernel: true, Replay: replay}
	return plan, n.step("plan", nil)
}

func (n *fakeNode) Map(register func(entity.Address) error) error {
	if !n.remembered {
		n.t.Error("a mapping is made that a crash would lose")
	}
	if err := n.step("connect", func() { n.mapped = true }); err != nil {
		return err
	}
	if err := register(address); err != nil {
		return err
	}
	return n.step("serve", nil)
}

func (n *fakeNode) Unmap(force bool) (clean bool, _ error) {
	clean = n.mapped && !force && !n.closesUncleanly
	return clean, n.step("unmap", func() { n.mapped = false })
}

func (n *fakeNode) Health() volume.Health { return n.mappingHealth }
func (n *fakeNode) Unbind(bool) error     { return n.step("unbind", nil) }
func (n *fakeNode) Apply() error          { return n.step("limit", func() { n.limited = true }) }
func (n *fakeNode) Lift(bool)             { _ = n.step("lift", func() { n.limited = false }) }

type fakeFilesystem struct{ *fakeNode }

func (f fakeFilesystem) StartsBlank() (bool, error) { return !f.hasData, f.step("read", nil) }

func (f fakeFilesystem) Formatter() (func() error, error) {
	return func() error { return f.write("format", volume.Formatting, nil) }, f.step("find mkfs", nil)
}

func (f fakeFilesystem) Mount(*record.Record) error {
	return f.write("mount", volume.Used, func() { f.mounted = true })
}

func (f fakeFilesystem) Unmount(bool) error    { return f.step("unmount", func() { f.mounted = false }) }
func (f fakeFilesystem) Health() volume.Health { return f.filesystemHealth }
