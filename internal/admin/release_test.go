package admin

import (
	"errors"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestReleaseWarnsOnlyOfLiveNodes(t *testing.T) {
	e := testVolume("db", "a", "b", "c")
	e.rec.Holders[2].State = record.Released
	plan, err := planRelease(e, e.rec.Holders, Nodes{liveNode("a"), silentNode("b"), liveNode("c")}, nil, "why")
	wantActions(t, plan, err, "release", "release")
	if len(plan.Warnings) != 1 {
		t.Errorf("the warnings are %q", plan.Warnings)
	}
	wantText(t, plan.Warnings, `node "a" is alive`)
	wantText(t, plan.Notes, afterRelease)
}

func TestReleaseOfOneNode(t *testing.T) {
	e := testVolume("db", "a@east", "b@east", "b@west")
	if holders, err := holdersOn(e, "a"); err != nil || len(holders) != 1 || holders[0].Node != "a@east" {
		t.Errorf("got %v and %v", holders, err)
	}
	_, err := holdersOn(e, "c")
	wantError(t, err, volume.ErrNotFound, "does not hold volume rbd/db")
	_, err = holdersOn(e, "b")
	wantError(t, err, volume.ErrInvalid, "fits 2 nodes")
}

func TestReleaseNeverFencesAForeignClient(t *testing.T) {
	foreign := []Client{{Address: foreignAddress, Owner: OwnerForeign, Watching: true}}
	_, err := planRelease(testVolume("db"), nil, nil, foreign, "why")
	wantError(t, err, volume.ErrRefused, string(foreignAddress))

	held := testVolume("db", "a")
	plan, err := planRelease(held, held.rec.Holders, nil, foreign, "why")
	wantActions(t, plan, err, "release")
	wantText(t, plan.Notes, "until the foreign client has gone")
}

func TestReleaseFinishesAPendingFence(t *testing.T) {
	e := testVolume("db")
	e.rec.Condemn(record.Target{Client: record.Client{Address: foreignAddress}})
	plan, err := planRelease(e, nil, nil, nil, "why")
	wantActions(t, plan, err, "settle")
	if _, found := findClient(e, nil, foreignAddress); !found {
		t.Error("--client cannot name the pending fence")
	}
	if _, found := findClient(e, []Client{{Address: foreignAddress}}, holderAddress); found {
		t.Error("--client can name a client that does not use the image")
	}
}

func TestAReleaseCoversOnlyTheGrantThatWasShown(t *testing.T) {
	planned := testVolume("db", "a").rec
	regranted := testVolume("db", "a", "a").rec
	regranted.Holders = regranted.Holders[1:]
	moved := testVolume("db", "a", "b").rec
	moved.Holders = moved.Holders[1:]
	detached := testVolume("db", "a").rec
	detached.Holders = nil
	joined := testVolume("db", "a", "b").rec
	for rec, want := range map[*record.Record]bool{planned: false, detached: false, joined: false, regranted: true, moved: true} {
		if attachedSince(planned.Epoch, planned.Holders[0], rec) != want {
			t.Errorf("%+v: want %t", rec.Holders, want)
		}
	}
}

func TestReleaseClientGoesByItsOwner(t *testing.T) {
	e := testVolume("db")
	for _, owner := range []Owner{OwnerController, OwnerMirror, OwnerStaging, OwnerUnknown} {
		_, err := planReleaseClient(e, Client{Address: foreignAddress, Owner: owner}, "why")
		wantError(t, err, volume.ErrRefused, "in nobody's way")
	}
	_, err := planReleaseClient(e, Client{Address: holderAddress, Owner: OwnerHolder, Node: "a"}, "why")
	wantError(t, err, volume.ErrRefused, "palisade release db --node a")
	for client, warning := range map[Client]string{
		{Address: foreignAddress, Owner: OwnerForeign, Kernel: true}: "kernel client",
		{Address: foreignAddress, Owner: OwnerLeftover}:              "loses all of Ceph",
	} {
		plan, err := planReleaseClient(e, client, "why")
		wantActions(t, plan, err, "release-client")
		wantText(t, plan.Warnings, warning, "10.0.0.7")
	}
}

func TestForgetFencesThenUnregistersThenUnpublishes(t *testing.T) {
	alias := testVolume("one", "a")
	alias.ID = "another handle"
	entries := []entry{testVolume("one", "a"), alias, testVolume("two", "b", "a"), testVolume("three", "b")}
	plan, err := planNode("a", Nodes{silentNode("a")}, entries, "why").forget("a")
	wantActions(t, plan, err, "release", "release", "unregister", "unpublish", "unpublish")
	for _, step := range plan.Steps {
		if step.Node != "a" {
			t.Errorf("%+v is for another node", step)
		}
	}
}

func TestForgetRefusals(t *testing.T) {
	entries := []entry{testVolume("one", "a")}
	_, err := planNode("a", Nodes{liveNode("a")}, entries, "why").forget("a")
	wantError(t, err, volume.ErrRefused, "is alive")

	plan := planNode("a", nil, append(entries, unreadableVolume("damaged", errors.New("bad JSON"))), "why")
	wantActions(t, plan.Plan, nil, "release")
	_, err = plan.forget("a")
	wantError(t, err, volume.ErrRefused, "may still hold damaged")
}

func TestAFenceReasonIsBoundedAndPrintable(t *testing.T) {
	if got := fenceReason("fenced", "me", ""); got != "fenced by me" {
		t.Errorf("got %q", got)
	}
	if got := fenceReason("fenced", "me", strings.Repeat("\n", 999)); got != "fenced by me: "+strings.Repeat(" ", 200) {
		t.Errorf("got %q", got)
	}
}
