package cephfs

import (
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/volume"
)

const testKey = "AQAAAAAAAAAAABAAAAAAAAAAAAAAAAAAAAAAAA=="

func testRequest() Request {
	return Request{
		Request: datapath.Request{
			Login:    ceph.Login{User: "node", Key: testKey, Cluster: ceph.Cluster{Monitors: []string{"10.0.0.1:6789"}}},
			Monitors: ceph.Monitors{V1: []string{"10.0.0.1:6789"}, V2: []string{"10.0.0.1:3300"}},
		},
		Filesystem: "shared", Path: "/volumes/csi/a b",
		Client: volume.ClientOptions{Kernel: []string{"norbytes"}, Common: []string{`context="a:b:c:s0:c1,c2"`}},
	}
}

func TestTheKernelsOptionsEndWithThoseThatFencingNeeds(t *testing.T) {
	source, data, err := mountArguments(testRequest())
	if err != nil || source != "10.0.0.1:3300:/volumes/csi/a b" || !strings.Contains(data, `ms_mode=prefer-crc,norbytes,context="a:b:c:s0:c1,c2",`) ||
		!strings.HasSuffix(data, ",mds_namespace=shared,recover_session=no,noshare") {
		t.Errorf("got %q, %q, %v", source, data, err)
	}
	long := testRequest()
	long.Client.Kernel = slices.Repeat(long.Client.Kernel, 500)
	if _, _, err := mountArguments(long); err == nil {
		t.Error("the kernel would have cut noshare off")
	}
}

func TestCephFuseHasItsKeyOnlyInItsSettings(t *testing.T) {
	request := testRequest()
	request.Options.MapOptions = []string{"ms_mode=secure"}
	conf, err := fuseConf(request)
	for _, line := range []string{"key = " + testKey, "client_reconnect_stale = false", "ms_client_mode = secure", "mon_host = v2:10.0.0.1:3300"} {
		if err != nil || !strings.Contains(conf, line+"\n") {
			t.Errorf("the settings lack %q: %v", line, err)
		}
	}
	if arguments := strings.Join(fuseArguments(order{Request: request}), " "); strings.Contains(arguments, testKey) || !strings.Contains(arguments, `c1\,c2`) {
		t.Errorf("the arguments are %s", arguments)
	}
}

func TestOnlyASynchronousCephFuseHasNoCache(t *testing.T) {
	for flag, uncached := range map[string]bool{"sync": true, "dirsync": false} {
		request := testRequest()
		request.Client.Common = []string{flag}
		if conf, err := fuseConf(request); err != nil || strings.Contains(conf, "client_oc = false\n") != uncached {
			t.Errorf("with %s the settings are %q, %v", flag, conf, err)
		}
	}
}

func TestTheKernelsStatus(t *testing.T) {
	for text, want := range map[string]kernelStatus{
		"instance: client.4305 (3)10.0.0.2:0/2217216011\nblocklisted: false\n": {address: "10.0.0.2:0/2217216011"},
		"instance: client.4305 (1)[fd00::2]:0/7\nblocklisted: true\n":          {address: "[fd00::2]:0/7", blocklisted: true},
		"instance: client.0 (0)(unknown sockaddr family 0)/7\n":                {},
	} {
		if got, err := parseStatus(text); got != want || (err != nil) != (want == kernelStatus{}) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}
