package entity_test

import (
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// An empty value means that the text is refused.
var addresses = map[string]entity.Address{
	"10.0.0.2:0/1454419385":                   "10.0.0.2:0/1454419385",
	"v1:10.0.0.2:0/7\n":                       "10.0.0.2:0/7",
	"any:10.0.0.2:0/7":                        "10.0.0.2:0/7",
	"[v2:10.0.0.2:6800/7,v1:10.0.0.2:6801/7]": "10.0.0.2:6800/7",
	"[fd00:0:0::2]:0/7":                       "[fd00::2]:0/7",
	"10.0.0.2:0/007":                          "10.0.0.2:0/7",
	"10.0.0.2":                                "",
	"10.0.0.2:0":                              "",
	"10.0.0.2:0/4294967296":                   "",
	"[fe80::1%eth0]:0/7":                      "",
	"node-1:0/7":                              "",
	"10.0.0.2:0/7" + strings.Repeat(" ", 256): "",
}

func TestParseAddress(t *testing.T) {
	for text, want := range addresses {
		if got, err := entity.ParseAddress(text); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q, %v; want %q", text, got, err, want)
		}
	}
}

func FuzzParseAddress(f *testing.F) {
	for text := range addresses {
		f.Add(text)
	}
	f.Add("10.0.0.2:0/00")
	f.Fuzz(func(t *testing.T, text string) {
		address, err := entity.ParseAddress(text)
		if err != nil {
			return
		}
		if again, err := entity.ParseAddress(string(address)); err != nil || again != address {
			t.Fatalf("%q reads back as %q, %v", address, again, err)
		}
		if wholeHost := strings.HasSuffix(string(address), "/0"); (address.CheckSingle() != nil) != wholeHost {
			t.Fatalf("%q: CheckSingle says %v", address, address.CheckSingle())
		}
	})
}
