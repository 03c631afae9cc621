package datapath

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestAddDefaults(t *testing.T) {
	const refused = "refused"
	for _, test := range []struct {
		ofCeph, clientMode, ofClass string
		want                        string
	}{
		{clientMode: "crc secure"},
		{ofCeph: " ms_mode=secure, rxbounce,\n", ofClass: "notrim", want: "ms_mode=secure,rxbounce,notrim"},
		{ofCeph: "ms_mode=prefer-crc,queue_depth=8", ofClass: "ms_mode=secure", want: "queue_depth=8,ms_mode=secure"},
		{ofCeph: "share,osd_request_timeout=5,read_from_replica=balance,rw,key=x,notrim a b,crc", want: "crc"},
		{ofCeph: "exclusive,lock_on_read"},
		{ofCeph: "exclusive", ofClass: "exclusive", want: "exclusive"},
		{clientMode: "secure", want: "ms_mode=secure"},
		{clientMode: "secure", ofClass: "ms_mode=legacy", want: "ms_mode=legacy"},
		{ofCeph: "ms_mode=secur", want: refused},
		{ofCeph: "ms-mode=secure", want: refused},
		{ofCeph: "rxbounce ms_mode=secure", want: refused},
	} {
		request := Request{Options: volume.NodeOptions{MapOptions: volume.SplitList(test.ofClass)}}
		err := request.AddDefaults(rbd.MapDefaults{Options: test.ofCeph, ClientMode: test.clientMode})
		got := strings.Join(request.Options.MapOptions, ",")
		if errors.Is(err, volume.ErrRefused) {
			got = refused
		}
		if got != test.want {
			t.Errorf("%+v: got %q, %v", test, got, err)
		}
	}
}

func TestOnlyDefaultsAreLeftOutForAnOldKernel(t *testing.T) {
	request := Request{Options: volume.NodeOptions{MapOptions: []string{"abort_on_full"}}}
	if err := request.AddDefaults(rbd.MapDefaults{Options: "rxbounce,ms_mode=secure,notrim"}); err != nil {
		t.Fatal(err)
	}
	got := request.WithoutUnknownDefaults(func(option string) bool { return option == "notrim" })
	if want := []string{"ms_mode=secure", "notrim", "abort_on_full"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAMapperThatEncryptsNeverDialsMsgr1(t *testing.T) {
	request := Request{
		Login:    ceph.Login{Cluster: ceph.Cluster{Monitors: []string{"10.0.0.1:6789"}}},
		Monitors: ceph.Monitors{V1: []string{"10.0.0.1:6789"}, V2: []string{"10.0.0.1:3300"}},
		Options:  volume.NodeOptions{MapOptions: []string{"ms_mode=secure"}},
	}
	login, err := request.LibrbdLogin()
	if err != nil || !slices.Equal(login.Cluster.Monitors, []string{"v2:10.0.0.1:3300"}) {
		t.Errorf("got the monitors %q, %v", login.Cluster.Monitors, err)
	}
	request.Monitors.V2 = nil
	if _, err := request.LibrbdLogin(); !errors.Is(err, volume.ErrRefused) {
		t.Errorf("with no msgr2 monitor: got %v, want a refusal", err)
	}
}
