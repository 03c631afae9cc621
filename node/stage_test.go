package node

import (
	"errors"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

var writable = volume.Access{Mode: volume.SingleNodeWriter}

func grantedTo(t *testing.T, node string, access volume.Access) *record.Record {
	t.Helper()
	rec := record.New(volume.Spec{Pool: "rbd", Image: "image"}, volume.Used, "0")
	must(t, errorOf(rec.Grant(record.Request{Node: node, Handle: testHandle, Access: access}, time.Now())))
	return rec
}

func TestTheGrantMustCoverTheRequest(t *testing.T) {
	o := stager{newTestService(t).newOperation(t.Context(), testHandle, nil)}
	shared := volume.Access{Mode: volume.MultiNodeWriter, Block: true}
	must(t, errorOf(o.checkGrant(grantedTo(t, "node-1", shared), shared)))
	expect(t, errorOf(o.checkGrant(grantedTo(t, "node-1", shared), writable)), volume.ErrRefused, "cannot be mounted")
	expect(t, errorOf(o.checkGrant(grantedTo(t, "node-2", writable), writable)), volume.ErrRefused, "node-2")
}

func TestARepeatedStageMustMatchTheFirst(t *testing.T) {
	o := stager{newTestService(t).newOperation(t.Context(), testHandle, nil)}
	o.attached = stagedAt(t.TempDir())
	o.attached.Access = volume.Access{Mode: volume.SingleNodeWriter, Block: true}
	confirm := func(path string, access volume.Access) error {
		request := stageRequest{path: path, Capability: csiconv.Capability{Access: access}}
		return o.confirmStaged(grantedTo(t, "node-1", writable), request)
	}
	anotherPod := volume.Access{Mode: volume.SingleNodeReader, Block: true, ReadOnly: true}
	must(t, confirm(o.attached.StagingPath, anotherPod))
	expect(t, confirm(t.TempDir(), anotherPod), volume.ErrExists, "already staged")
	expect(t, confirm(o.attached.StagingPath, writable), volume.ErrExists, "already staged")
}

func TestASecondPodIsRefusedWhereOneIsAllowed(t *testing.T) {
	o := publisher{newTestService(t).newOperation(t.Context(), testHandle, nil)}
	first, second := target{Path: "/proc", Ready: true}, target{Path: t.TempDir()} // only the mount table is read
	check := func(mode volume.Mode, existing, wanted target) (bool, error) {
		o.attached = stagedAt("/staging", existing)
		o.attached.Access.Mode = mode
		return o.checkOtherTargets(grantedTo(t, "node-1", o.attached.Access), wanted, o.attached.Access)
	}
	expect(t, errorOf(check(volume.SingleNodeWriter, first, second)), volume.ErrRefused, "it allows one pod")
	must(t, errorOf(check(volume.SingleNodeMultiWriter, first, second)))
	must(t, errorOf(check(volume.SingleNodeWriter, target{Path: "/proc", Stale: true}, second)))
	readOnly := target{Path: first.Path, ReadOnly: true}
	expect(t, errorOf(check(volume.SingleNodeWriter, first, readOnly)), volume.ErrExists, "readonly: false")
	if published, err := check(volume.SingleNodeWriter, first, first); !published || err != nil {
		t.Errorf("a repeated call: got %t, %v", published, err)
	}
}

func TestTheCauseOfAFailedStaging(t *testing.T) {
	c := &cephAccess{node: "node-1", handle: testHandle}
	ours, theirs := grantedTo(t, "node-1", writable), grantedTo(t, "node-2", writable)
	revoked := grantedTo(t, "node-1", writable)
	revoked.Release(revoked.Epochs("node-1", testHandle), "by an operator")
	full := func() error { return volume.ErrExhausted }
	mkfs, refused := errors.New("mkfs failed"), registrationRefused{volume.ErrRefused}

	expect(t, c.causeOf(mkfs, theirs, full), volume.ErrRefused, "node-2")
	expect(t, c.causeOf(refused, revoked, full), volume.ErrRefused, "by an operator")
	expect(t, c.causeOf(volume.ErrUnavailable, ours, full), volume.ErrExhausted, "")
	must(t, c.causeOf(refused, theirs, full))
	must(t, c.causeOf(mkfs, ours, full))
	must(t, c.causeOf(volume.ErrUnavailable, ours, func() error { return volume.ErrUnavailable }))
}

// listedVolume has a record, and gives one answer about the blocklist.
type listedVolume struct {
	fencing.Volume
	rec    *record.Record
	status record.BlocklistStatus
}

func (v listedVolume) Load() (*record.Record, error) { return v.rec, nil }

func (v listedVolume) BlocklistStatus(entity.Address) (record.BlocklistStatus, error) {
	return v.status, nil
}

func TestAClientMustBeRegisteredAndUnlisted(t *testing.T) {
	const registered, other = "10.0.0.1:0/1", "10.0.0.1:0/2"
	rec := grantedTo(t, "node-1", writable)
	must(t, rec.Register(rec.Holders[0].Ticket(), record.Client{Address: registered}))
	for _, c := range []struct {
		address entity.Address
		status  record.BlocklistStatus
		fenced  bool
	}{
		{registered, record.Unlisted, false},
		{registered, record.ListedBriefly, true},
		{other, record.Unlisted, true},
		{"", record.Unlisted, false},
	} {
		found, err := inspectClient(listedVolume{rec: rec, status: c.status}, c.address)
		if err != nil || errors.Is(found.broken, datapath.ErrFenced) != c.fenced {
			t.Errorf("%+v: got %v, %v", c, found.broken, err)
		}
	}
}

func TestChoiceOfDataPathWithoutKRBD(t *testing.T) {
	fuseOnly := func(mounter volume.Mounter) error {
		if mounter == volume.KRBD {
			return errors.New("no rbd module")
		}
		return nil
	}
	for _, c := range []struct {
		flag, preferred volume.Mounter
		class           volume.NodeOptions
		refusal         string
	}{
		{volume.AutoMounter, volume.KRBD, volume.NodeOptions{Mounter: volume.AutoMounter}, ""},
		{volume.KRBD, volume.KRBD, volume.NodeOptions{Mounter: volume.FUSE}, ""},
		{volume.FUSE, volume.FUSE, volume.NodeOptions{Mounter: volume.KRBD, TryOtherMounters: true}, ""},
		{volume.AutoMounter, volume.FUSE, volume.NodeOptions{Mounter: volume.KRBD}, "the class asks for"},
		{volume.KRBD, volume.KRBD, volume.NodeOptions{Mounter: volume.AutoMounter}, "--mounter asks for"},
	} {
		paths := &dataPaths{config: Config{Mounter: c.flag}, preferred: c.preferred, probe: fuseOnly}
		got, err := paths.mounterFor(datapath.Request{Options: c.class})
		if c.refusal != "" {
			expect(t, err, volume.ErrRefused, c.refusal)
		} else if got != volume.FUSE {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
	paths := &dataPaths{config: Config{Mounter: volume.AutoMounter}, probe: fuseOnly}
	if got, err := paths.chooseMounter(); got != volume.FUSE {
		t.Errorf("got %q, %v", got, err)
	}
	paths.probe = func(volume.Mounter) error { return errors.New("not here") }
	expect(t, errorOf(paths.chooseMounter()), "", "no data path works")
}
