package bundledstate

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

// The entries are as release 0.2.0 stores them. Its chart reads members and needed.
func TestStoredStateOpens(t *testing.T) {
	state, err := Parse(map[string]string{
		"node.a.example": `{"address":"10.77.0.1","hostname":"a","fsid":"f","monitor":true,"osds":["u"],"problem":"p"}`,
		"summary":        `{"needed":{"a.example":"why"},"members":["a.example"],"notes":["n"],"directory":"/d"}`,
		"later":          "an entry of a later release",
	})
	want := State{
		Reports: map[string]Report{"a.example": {netip.MustParseAddr("10.77.0.1"), "a", "f", true, []string{"u"}, "p"}},
		Summary: Summary{map[string]string{"a.example": "why"}, []string{"a.example"}, []string{"n"}, "/d"},
	}
	if err != nil || !reflect.DeepEqual(state, want) {
		t.Errorf("got %+v, %v", state, err)
	}
	if _, err := Parse(map[string]string{"node.a": "{"}); err == nil || !strings.Contains(err.Error(), "node.a") {
		t.Errorf("a report that cannot be read must not look like none, but: %v", err)
	}
}
