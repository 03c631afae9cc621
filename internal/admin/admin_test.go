package admin

import (
	"errors"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestPickNode(t *testing.T) {
	for _, test := range []struct {
		name, want string
		err        error
	}{
		{"a", "a@east", nil},
		{"b", "", volume.ErrInvalid},
		{"b@west", "b@west", nil},
		{"c", "c", nil},
		{"east", "", volume.ErrNotFound},
		{"", "", volume.ErrNotFound},
	} {
		got, err := pickNode([]string{"b@east", "a@east", "b@west", "a@east", "c@east", "c"}, test.name)
		if got != test.want || !errors.Is(err, test.err) {
			t.Errorf("%q gives %q and %v, want %q and %v", test.name, got, err, test.want, test.err)
		}
	}
}

func TestCapsAreOnlyEverAdded(t *testing.T) {
	const mon = `mon 'profile rbd, allow command "osd blocklist"'`
	for _, test := range []struct {
		caps            map[string]string
		namespace, want string
	}{
		{nil, "", mon + ` osd 'profile rbd pool=p'`},
		{nil, "n", mon + ` osd 'profile rbd pool=p namespace=n'`},
		{map[string]string{"mon": "profile rbd", "osd": "profile rbd", "mgr": "allow rw"}, "", `mgr 'allow rw' ` + mon + ` osd 'profile rbd'`},
		{map[string]string{"mon": "allow *", "osd": "profile rbd pool=pp"}, "", `mon 'allow *' osd 'profile rbd pool=pp, profile rbd pool=p'`},
		{map[string]string{"mon": "profile rbd, allow command 'osd blocklist'", "osd": "allow *"}, "", `mon 'profile rbd, allow command '\''osd blocklist'\''' osd 'allow *'`},
	} {
		if got := capsArguments(withDriverCaps(ceph.Account{Caps: test.caps}, []string{"p"}, test.namespace)); got != test.want {
			t.Errorf("%v gives %s, want %s", test.caps, got, test.want)
		}
	}
}
