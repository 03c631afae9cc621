package admin

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	holderAddress  entity.Address = "10.0.0.1:0/1"
	foreignAddress entity.Address = "10.0.0.7:0/7"
)

// testVolume is the volume rbd/IMAGE of the PVC default/IMAGE, mapped on each of the nodes.
func testVolume(image string, nodes ...string) entry {
	id := volume.ID{Place: volume.Place{Cluster: "ceph", Pool: 1}, Image: fmt.Sprintf("%x", image)}
	rec := record.New(volume.Spec{Pool: "rbd", Image: image, Size: 1 << 30}, volume.Used, "token")
	for _, node := range nodes {
		rec.Epoch++
		rec.Holders = append(rec.Holders, record.Holder{
			Node: node, Handle: id.String(), Epoch: rec.Epoch, State: record.Granted,
			Client: &record.Client{Address: holderAddress},
		})
	}
	names := Names{ID: id.String(), Pool: "rbd", Image: image, PV: "pv-" + image, Claim: "default/" + image}
	return entry{Names: names, at: id, rec: rec}
}

func deletedVolume(image string) entry {
	e := testVolume(image)
	e.ID, e.at.Image, e.rec.Phase = e.ID+"00", e.at.Image+"00", record.Deleting
	return e
}

func unreadableVolume(id string, problem error) entry {
	return entry{Names: Names{ID: id}, problem: problem}
}

func heartbeatRow(id string, beat uint64, age time.Duration) state.Row[state.Node] {
	return state.Row[state.Node]{Key: id, Value: state.Node{Beat: beat, Time: time.Now().Add(-age), Mounter: "fuse"}}
}

func liveNode(id string) Node   { return Node{ID: id, Alive: true, Mounter: "fuse"} }
func silentNode(id string) Node { return nodeOf(heartbeatRow(id, 1, time.Hour)) }

func wantText(t *testing.T, got any, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(fmt.Sprint(got), phrase) {
			t.Errorf("%q is not in:\n%v", phrase, got)
		}
	}
}

func wantError(t *testing.T, err error, kind volume.Kind, phrase string) {
	t.Helper()
	if err == nil || volume.KindOf(err) != kind {
		t.Errorf("got %v, want the kind %q", err, kind)
	}
	wantText(t, err, phrase)
}

func wantActions(t *testing.T, plan *Plan, err error, actions ...string) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, step := range plan.Steps {
		got = append(got, step.Action)
	}
	if !slices.Equal(got, actions) {
		t.Fatalf("the steps are %q, want %q", got, actions)
	}
}

// wantFinding wants one finding of that level, or none for "".
func wantFinding(t *testing.T, findings []Finding, level Level, phrases ...string) {
	t.Helper()
	if level == "" && len(findings) == 0 {
		return
	}
	if len(findings) != 1 || findings[0].Level != level {
		t.Errorf("got %v, want the level %q and %q", findings, level, phrases)
	}
	wantText(t, findings, phrases...)
}
