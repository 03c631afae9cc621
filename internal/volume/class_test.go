package volume_test

import (
	"errors"
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func classOf(t *testing.T, parameters map[string]string) volume.Class {
	t.Helper()
	class, err := volume.ParseClass(parameters)
	if err != nil {
		t.Fatal(err)
	}
	return class
}

func TestValuesAsPeopleTypeThemMeanTheSame(t *testing.T) {
	clean := map[string]string{"pool": "rbd"}
	typed := map[string]string{"pool": "\uFEFF rbd\r\n", "dataPool": ""}
	for name, forms := range map[string][2]string{
		"imageFeatures":    {"layering,exclusive-lock", "Layering, exclusive-lock, "},
		"tryOtherMounters": {"true", "True"},
		"encrypted":        {"false", "FALSE\n"},
		"exclusivity":      {"pod", " Pod"},
		"mounter":          {"krbd", "RBD"},
		"mapOptions":       {"rxbounce,queue_depth=64", "krbd: rxbounce, queue_depth=64; nbd:try-netlink"},
		"mkfsOptions":      {"-m 1 -L x", " -m  1\t-L x\n"},
		"retainFor":        {"48h", "2 D"},
		"pinTo":            {"hostname", "kubernetes.io/hostname"},
	} {
		clean[name], typed[name] = forms[0], forms[1]
	}
	if got, want := classOf(t, typed), classOf(t, clean); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestOptionsThatCouldReachPastTheVolumeAreRefused(t *testing.T) {
	for name, values := range map[string][]string{
		"mapOptions": {
			"share", "krbd:share", "noshare,share", "secret=x", "key=x", "name=admin", "_pool_ns=x", "ro", "ip=10.0.0.1",
			"queue_depth=1 pool image", "queue_depth=1\nshare", "rxbounce=1", "lock_timeout=0", "ms_mode=crc=share",
			"read_from_replica=balance", "osd_request_timeout=5", "crush_location=zone:a", "other:rxbounce",
		},
		"unmapOptions": {"full", "force 1"},
		"mkfsOptions":  {"/dev/sda", "-L x /dev/sda", "-d /etc", "-J device=sda", "-l logdev=sda", "-d file,name=x", "-E offset=4096", "-n", "-S", "--", "-L", "-L $(id)"},
		"pool":         {"a b", "a,share", "a/b", "-x", "a\x00"},
		"objectSize":   {"5000", "1024", "4M"},
		"stripeUnit":   {"65536"},
		"retainFor":    {"-1h", "24", "9999d"},
	} {
		for _, value := range values {
			parameters := map[string]string{"pool": "rbd"}
			parameters[name] = value
			if _, err := volume.ParseClass(parameters); !errors.Is(err, volume.ErrInvalid) || !strings.Contains(err.Error(), name) {
				t.Errorf("%s: %q gave %v", name, value, err)
			}
		}
	}
}

func TestPlacement(t *testing.T) {
	const zoned = `[{"poolName":"pa","domainSegments":[{"domainLabel":"topology.kubernetes.io/zone","value":"a"}]},
		{"poolName":"pb","dataPool":"ec","domainSegments":[{"domainLabel":"zone","value":"b"}]}]`
	b1, c2 := volume.Segment{"ceph": "true", "zone": "b", "hostname": "n1"}, volume.Segment{"ceph": "true", "zone": "c", "hostname": "n2"}
	for _, test := range []struct {
		parameters map[string]string
		wanted     []volume.Segment
		pool       string
		topology   volume.Segment
	}{
		{map[string]string{"pool": "p"}, []volume.Segment{b1}, "p", volume.Everywhere()},
		{map[string]string{"pool": "p", "pinTo": "zone"}, []volume.Segment{c2, b1}, "p", volume.Segment{"zone": "c"}},
		{map[string]string{"topologyConstrainedPools": zoned}, []volume.Segment{c2, b1}, "pb", volume.Segment{"zone": "b"}},
		{map[string]string{"topologyConstrainedPools": zoned}, nil, "pa", volume.Segment{"zone": "a"}},
		{map[string]string{"topologyConstrainedPools": zoned, "pinTo": "hostname"}, []volume.Segment{b1}, "pb", volume.Segment{"zone": "b", "hostname": "n1"}},
		{map[string]string{"topologyConstrainedPools": zoned}, []volume.Segment{c2}, "", nil},
		{map[string]string{"poolPrefix": "local-", "pinTo": "hostname"}, []volume.Segment{c2, b1}, "local-n2", volume.Segment{"hostname": "n2"}},
		{map[string]string{"poolPrefix": "local-", "pinTo": "hostname"}, nil, "", nil},
		{map[string]string{"pool": "p", "pinTo": "rack"}, []volume.Segment{b1}, "", nil},
	} {
		got, err := classOf(t, test.parameters).Place(test.wanted)
		if got.Pool != test.pool || !maps.Equal(got.Topology, test.topology) || errors.Is(err, volume.ErrExhausted) != (test.pool == "") {
			t.Errorf("%v for %v gave %+v, %v", test.parameters, test.wanted, got, err)
		}
	}
}

func TestSizesAreWholeMiBWithinTheRange(t *testing.T) {
	const mib = volume.MiB
	for _, test := range []struct {
		sizes       volume.SizeRange
		floor, want int64
	}{
		{volume.SizeRange{}, 0, volume.DefaultSize},
		{volume.SizeRange{Required: 1}, 0, mib},
		{volume.SizeRange{Required: mib + 1}, 0, 2 * mib},
		{volume.SizeRange{Limit: 5*mib + 1}, 0, 5 * mib},
		{volume.SizeRange{Required: mib}, volume.MinXFSSize, volume.MinXFSSize},
		{volume.SizeRange{Required: mib + 1, Limit: mib + 2}, 0, 0},
		{volume.SizeRange{Required: 1<<63 - 1}, 0, 0},
	} {
		got, err := test.sizes.Pick(test.floor, volume.DefaultSize)
		if got != test.want || errors.Is(err, volume.ErrOutOfRange) != (test.want == 0) {
			t.Errorf("%+v gave %d, %v, want %d", test.sizes, got, err, test.want)
		}
	}
}
