package admin

import (
	"encoding/json"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

func shown(image string, phase record.Phase, holders ...Holder) Volume {
	return Volume{Names: testVolume(image).Names, Size: 1 << 30, Phase: phase, Holders: holders}
}

func TestStatusTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		since := time.Now().Add(-time.Minute)
		db := shown("db", record.Ready,
			Holder{Node: "a@east", State: record.Granted, Since: since},
			Holder{Node: "b@east", State: record.Released, Since: since})
		db.Health = volume.Health{{Reason: volume.PoolFull}}
		db.KeptFor = []rbdbackend.Keeper{{Kind: rbdbackend.Clone, Name: "rbd/copy"}}
		old := shown("old", record.Deleting)
		old.Deleted, old.KeptUntil = since, time.Now().Add(time.Hour)
		volumes := []Volume{db, old, shown("purged", record.Purging)}

		volumes[0].Used = new(int64(300 << 20))
		status := newStatus(volumes, Nodes{liveNode("a@east"), silentNode("b@east")})
		status.Pools = []volume.PoolRoom{{Name: "rbd", Stored: 9 << 30, Available: 1 << 30, Claimed: 10 << 40}}
		got := status.String()
		const want = `VOLUME  CLAIM       SIZE  USED   HOLDER           SINCE             HEALTH
rbd/db  default/db  1Gi   300Mi  a, b (released)  60s ago, 60s ago  PoolFull

DELETED VOLUME  CLAIM        SIZE  USED  DELETED  KEPT
rbd/old         default/old  1Gi   ?     60s ago  until 2000-01-01T01:00:00Z

POOL  STORED  FREE  FULL           CLAIMED
rbd   9Gi     1Gi   90% (filling)  10Ti (overcommitted)

NODE  HOST  TOPOLOGY  MOUNTER  VOLUMES  HEARTBEAT
a     -     -         fuse     1        0s ago
b     -     -         fuse     0        silent, last 60m ago
`
		if got != want {
			t.Errorf("got\n%s\nwant\n%s", got, want)
		}
	})
}

func TestAnEmptyStatusHasListsAndNotNulls(t *testing.T) {
	status := newStatus(nil, Nodes{})
	encoded, _ := json.Marshal(status)
	wantText(t, string(encoded), `{"volumes":[],"deleted":[],"nodes":[]}`)
	wantText(t, status, "There are no volumes.")
}

func TestNodesOfSeveralInstancesAreNamedInFull(t *testing.T) {
	wantText(t, newStatus(nil, Nodes{liveNode("a@east"), liveNode("a@west")}), "a@east", "a@west")
}

func TestWhyADeletedVolumeIsKept(t *testing.T) {
	keepers := []rbdbackend.Keeper{{Kind: rbdbackend.ForeignSnapshot, Name: "s"}, {Kind: rbdbackend.Clone}}
	wantText(t, Volume{Snapshots: 2}.kept(), "for its 2 snapshots")
	wantText(t, Volume{KeptFor: keepers}.kept(), keepers[0].String(), "and 1 more")
	wantText(t, Volume{}.kept(), "no longer")
}

func TestEachKindOfProblemIsShownOnce(t *testing.T) {
	down := volume.ErrUnavailable.Errorf("down")
	entries := []entry{
		testVolume("db"), unreadableVolume("a", down), unreadableVolume("b", down), unreadableVolume("c", record.ErrUnreadable),
	}
	if got := problemsOf(entries); len(got) != 2 {
		t.Errorf("got %q", got)
	}
}

func TestANodeWithAWrongClockIsAliveIfItsHeartbeatChanges(t *testing.T) {
	damaged := nodeOf(state.Row[state.Node]{Key: "damaged", Err: errors.New("bad JSON")})
	nodes := Nodes{silentNode("behind"), nodeOf(heartbeatRow("ahead", 1, -time.Hour)), silentNode("dead"), damaged}
	nodes.noteHeartbeats([]state.Row[state.Node]{
		heartbeatRow("behind", 2, time.Hour), heartbeatRow("ahead", 2, -time.Hour),
		heartbeatRow("dead", 1, time.Hour), heartbeatRow("new", 1, 0),
	})
	for id, alive := range map[string]bool{"behind": true, "ahead": true, "dead": false, "damaged": false, "new": false} {
		if got := nodes.heartbeatOf(id); (got.Silence == 0) != alive {
			t.Errorf("%s has the heartbeat %+v", id, got)
		}
	}
	if nodes[0].skew <= 0 || nodes[1].skew >= 0 {
		t.Errorf("the skews are %s and %s", nodes[0].skew, nodes[1].skew)
	}
}

func TestOwnerOf(t *testing.T) {
	rec := testVolume("db", "a").rec
	user := entity.User{Address: foreignAddress}
	for client, want := range map[record.ForeignClient]Owner{
		{User: user}:                                  OwnerForeign,
		{User: user, Blocklisted: true}:               OwnerLeftover,
		{User: user, Controller: true}:                OwnerLeftover,
		{User: user, Controller: true, Answers: true}: OwnerController,
		{User: user, Mirror: true}:                    OwnerMirror,
	} {
		if got, _ := ownerOf(rec, []record.ForeignClient{client}, foreignAddress); got != want {
			t.Errorf("%+v is %s, want %s", client, got, want)
		}
	}
	if owner, node := ownerOf(rec, nil, holderAddress); owner != OwnerHolder || node != "a" {
		t.Errorf("the holder is %s on %q", owner, node)
	}
	if owner, _ := ownerOf(nil, nil, holderAddress); owner != OwnerUnknown {
		t.Errorf("without a record it is %s", owner)
	}
}

func TestWhoSaysWhatToDoNext(t *testing.T) {
	held := func(holderState record.State, alive bool) Volume {
		return shown("db", record.Ready, Holder{Node: "a@east", State: holderState, Alive: alive})
	}
	missing := shown("db", record.Ready)
	missing.Health = volume.Health{{Reason: volume.ImageMissing}}
	for phrase, who := range map[string]Who{
		"any node can have it":       {Volume: shown("db", record.Ready)},
		"record must be readable":    {Volume: shown("db", "")},
		"palisade undelete db":       {Volume: shown("db", record.Deleting)},
		"its data is being removed":  {Volume: shown("db", record.Purging)},
		"from a backup":              {Volume: missing},
		"is not confirmed":           {Volume: held(record.Revoking, true)},
		`delete its pod on node "a"`: {Volume: held(record.Released, true)},
		"is silent":                  {Volume: held(record.Granted, false)},
		"stop pod default/db-0.": {
			Volume: held(record.Granted, true), Pods: []Pod{{Name: "default/db-0", Node: "a"}, {Name: "x", Node: "b"}},
		},
		"release db --client 10.0.0.7:0/7": {
			Volume: shown("db", record.Ready), Clients: []Client{{Address: foreignAddress, Owner: OwnerForeign}},
		},
	} {
		who.Next = who.advise()
		if len(who.Next) != 1 {
			t.Errorf("the advice is %q", who.Next)
		}
		wantText(t, &who, "rbd/db", phrase)
	}
}

func TestLedgerTable(t *testing.T) {
	wantText(t, &Ledger{}, "No client has been fenced.")
	ledger := &Ledger{Fences: []Fence{
		{Client: holderAddress, Blocklist: Listed, Gone: true, PruneAt: time.Unix(86400, 0)},
		{Blocklist: BlocklistUnknown, Problem: "down"},
		{Blocklist: BlocklistUnknown, Problem: "down"},
	}}
	wantText(t, ledger.String()+"END", "listed, gone", "1970-01-02T00:00:00Z", "Problems:\n  - down\nEND")
}

func TestTheGistIgnoresThePassingOfTime(t *testing.T) {
	at := func(age time.Duration) string {
		return newStatus(nil, Nodes{nodeOf(heartbeatRow("node-1", 1, age))}).Gist()
	}
	if at(0) != at(2*time.Second) || at(0) == at(time.Hour) {
		t.Errorf("a live node gives %q and %q, and a silent one %q", at(0), at(2*time.Second), at(time.Hour))
	}
}
