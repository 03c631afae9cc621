package node

import (
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath/discover"
	"github.com/palisade-csi/palisade/internal/fencing/record"
)

func TestIsGone(t *testing.T) {
	const ours, theirs = "10.0.0.2:0/1", "10.0.0.2:0/2"
	named, nameless := record.Client{Address: ours, Mapping: "a"}, record.Client{Address: ours}
	other := attachment{Mapping: "b", Address: theirs}
	a, b := discover.Remains{Names: []string{"a"}}, discover.Remains{Names: []string{"b"}}
	kernel := discover.Remains{KernelClients: []entity.Address{ours}}
	for name, c := range map[string]struct {
		client  record.Client
		state   attachment
		remains discover.Remains
		gone    bool
	}{
		"only another mapping":           {client: named, remains: b, gone: true},
		"its address in the state":       {client: named, state: attachment{Address: ours}},
		"its name in the state":          {client: named, state: attachment{Mapping: "a"}},
		"its mapper, with no state":      {client: named, remains: a},
		"its kernel client":              {client: named, remains: kernel},
		"no name, and nothing left":      {client: nameless, gone: true},
		"no name, a known mapping":       {client: nameless, state: other, remains: b, gone: true},
		"no name, an unknown mapping":    {client: nameless, remains: b},
		"no name, a mapping found again": {client: nameless, state: attachment{Mapping: "b"}, remains: b},
	} {
		if got := isGone(c.client, []*attachment{&c.state}, c.remains); got != c.gone {
			t.Errorf("%s: gone = %t, want %t", name, got, c.gone)
		}
	}
}
