package cephfs

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestEveryRankNeedsAnActiveServer(t *testing.T) {
	active, follower := server{Name: "a", State: "up:active"}, server{Name: "f", State: "up:standby-replay"}
	for want, fs := range map[string]Filesystem{
		"":                      {ranks: []int{0}, servers: []server{follower, active}},
		"rank 0 has no server":  {},
		"rank 1 has no server":  {ranks: []int{0, 1}, servers: []server{active}},
		"has stopped answering": {ranks: []int{0}, servers: []server{{State: "up:active", LaggySince: "now"}}},
		"is in up:reconnect":    {ranks: []int{0}, servers: []server{{State: "up:reconnect"}}},
	} {
		servers, err := fs.activeServers()
		if want == "" && (err != nil || !slices.Equal(servers, []server{active})) || want != "" && !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: got %v, %v", want, servers, err)
		}
	}
}

func TestASessionThatCannotBeReadFailsTheListing(t *testing.T) {
	sessions, err := parseSessions([]byte(`[{"inst":"client.41 v1:10.0.0.2:0/31","state":"stale","client_metadata":{"root":"/a"}}]`))
	if want := (Session{Address: "10.0.0.2:0/31", Name: "client.41", Root: "/a"}); err != nil || !slices.Equal(sessions, []Session{want}) {
		t.Errorf("got %+v, %v", sessions, err)
	}
	for _, listing := range []string{``, `{}`, `[{"state":"open"}]`} {
		if _, err := parseSessions([]byte(listing)); err == nil {
			t.Errorf("%q passes for a listing", listing)
		}
	}
}
