package krbd

import (
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestMapLine(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*datapath.Request)
		// want is the line for a kernel with msgr2, and old for one without, where that can map it.
		want, old string
	}{
		"plain": {
			func(*datapath.Request) {},
			"10.0.0.1:3300 name=u,key=m,lock_timeout=30,ms_mode=prefer-crc,noshare p i -",
			"10.0.0.1:6789 name=u,key=m,lock_timeout=30,noshare p i -",
		},
		"legacy": {
			func(r *datapath.Request) { r.Options.MapOptions = []string{"ms_mode=legacy"} },
			"10.0.0.1:6789 name=u,key=m,lock_timeout=30,ms_mode=legacy,noshare p i -",
			"10.0.0.1:6789 name=u,key=m,lock_timeout=30,noshare p i -",
		},
		"a monitor without msgr2": {
			func(r *datapath.Request) { r.Monitors.V1 = append(r.Monitors.V1, "10.0.0.2:6789") },
			"10.0.0.1:6789,10.0.0.2:6789 name=u,key=m,lock_timeout=30,noshare p i -", "",
		},
		"secure, and no monitor with msgr2": {
			func(r *datapath.Request) { r.Monitors.V2, r.Options.MapOptions = nil, []string{"ms_mode=secure"} }, "", "",
		},
		"namespace and options": {
			func(r *datapath.Request) {
				r.Volume.Namespace, r.Options.MapOptions = "ns", []string{"exclusive", "ms_mode=secure"}
			},
			"10.0.0.1:3300 name=u,key=m,lock_timeout=30,_pool_ns=ns,exclusive,ms_mode=secure,noshare p i -", "",
		},
		"read-only takes no lock": {
			func(r *datapath.Request) { r.ReadOnly, r.Options.MapOptions = true, []string{"exclusive"} },
			"10.0.0.1:3300 name=u,key=m,lock_timeout=30,ms_mode=prefer-crc,ro,noshare p i -", "",
		},
		"msgr2 only": {
			func(r *datapath.Request) { r.Monitors = ceph.Monitors{V2: []string{"[fd00::1]:3300"}} },
			"[fd00::1]:3300 name=u,key=m,lock_timeout=30,ms_mode=prefer-crc,noshare p i -", "",
		},
		"an option from an edited record": {
			func(r *datapath.Request) { r.Options.MapOptions = []string{"rxbounce,share"} }, "", "",
		},
		"an image renamed by hand": {func(r *datapath.Request) { r.Image = "a b" }, "", ""},
	} {
		request := datapath.Request{
			Login: ceph.Login{User: "u", Key: "secret"}, Pool: "p", Image: "i", Options: volume.DefaultNodeOptions(),
			Monitors: ceph.Monitors{V1: []string{"10.0.0.1:6789"}, V2: []string{"10.0.0.1:3300"}},
		}
		test.change(&request)
		if got, err := mapLine("m", request, true); got != test.want || (err != nil) != (test.want == "") {
			t.Errorf("%s: got %q, %v, want %q", name, got, err, test.want)
		}
		if got, err := mapLine("m", request, false); test.old != "" && got != test.old {
			t.Errorf("%s, without msgr2: got %q, %v, want %q", name, got, err, test.old)
		}
	}
}
