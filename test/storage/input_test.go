package storage

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

func TestBadInputIsNamedAndLeavesNothing(t *testing.T) {
	t.Parallel()
	with := func(name, value string) h.Claim { return h.Claim{Parameters: map[string]string{name: value}} }
	prefix := h.Name("bad")
	for _, test := range []struct {
		claim h.Claim
		says  []string
	}{
		{with("pool", ""), []string{"pool is required"}},
		{with("pool", "nope"), []string{"pool", "nope", "rbd-a"}},
		{with("pool", "rbd share"), []string{"pool", "letters"}},
		{with("dataPool", "nope"), []string{"dataPool", "rbd-a"}},
		{with("clusterID", "nope"), []string{"clusterID", lab.ClusterID}},
		{with("exclusive", "pod"), []string{`did you mean "exclusivity"`}},
		{with("exclusivity", "container"), []string{"exclusivity", "node, pod"}},
		{with("encrypted", "luks"), []string{"encrypted", "true and false"}},
		{with("thickProvision", "true"), []string{"thickProvision", "not supported"}},
		{with("fsType", "xfs"), []string{"fsType", "ext4"}},
		{with("mounter", "rbd-nbd"), []string{"mounter", "krbd"}},
		{with("imageFeatures", "layering,journaling"), []string{"imageFeatures", "journaling"}},
		{with("mapOptions", "share"), []string{"mapOptions", "share"}},
		{with("mapOptions", "queue_depth=1 other image"), []string{"queue_depth", "whole numbers"}},
		{with("mkfsOptions", "-d /etc"), []string{"mkfsOptions"}},
		{with("retainFor", "soon"), []string{"retainFor", "24h"}},
		{with("poolPrefix", "local-"), []string{"poolPrefix needs pinTo"}},
		{with("topologyConstrainedPools", "[{"), []string{"topologyConstrainedPools", "poolName"}},
		{h.Claim{Capability: h.Filesystem(h.RWO, "btrfs")}, []string{"fs_type", "ext4 and xfs"}},
		{h.Claim{Capability: h.Filesystem(h.RWX, "ext4")}, []string{"access_mode", "Block"}},
		{h.Claim{Capability: h.Filesystem(h.RWO, "ext4", "remount")}, []string{"mount_flags", "remount"}},
		{h.Claim{Size: -1}, []string{"capacity_range"}},
		{h.Claim{Secrets: map[string]string{"userID": "someone"}}, []string{"secrets", "userKey"}},
	} {
		test.claim.Name = h.Name(prefix)
		_, err := env.TryCreate(t, test.claim)
		h.WantCode(t, err, codes.InvalidArgument, test.says...)
	}
	env.WantGone(t, prefix)
}

func TestAPVCannotAddMapOptionsEither(t *testing.T) {
	t.Parallel()
	v := env.Create(t, blockClaim())
	h.Must(t, v.Publish(node1))
	v.VolumeContext["mapOptions"] = "rxbounce,share"
	h.WantCode(t, v.Stage(node1), codes.InvalidArgument, "mapOptions", "share")
	if holder := v.Record().Holders[0]; holder.Client != nil {
		t.Errorf("the volume was mapped, by %s", holder.Client.Address)
	}
}

// The harness searches every driver's debug log for the lab's keys when the lab ends.
func TestKeysReachNoErrorCommandLineOrFile(t *testing.T) {
	t.Parallel()
	key, err := env.Key(node1)
	h.Must(t, err)
	secret := strings.TrimSpace(key.UserKey)
	for code, secrets := range map[codes.Code]map[string]string{
		codes.InvalidArgument: {"userID": secret, "userKey": key.UserID},
		codes.Unauthenticated: {"userID": "nobody", "userKey": secret},
	} {
		_, err := env.TryCreate(t, h.Claim{Secrets: secrets})
		h.WantCode(t, err, code)
		if strings.Contains(err.Error(), secret) {
			t.Errorf("the error has the key: %v", err)
		}
	}

	claim := blockClaim()
	claim.Secrets = map[string]string{"userID": key.UserID, "userKey": secret}
	pod := env.Create(t, claim).Attach(node1)
	// The node's state is searched without entering the mounts in it.
	seen, err := pod.Node.Run(h.Context(t), "sh", "-c",
		`cat /proc/[0-9]*/cmdline /sys/bus/rbd/devices/*/config_info; find "$0" -xdev -type f -exec cat {} +; true`, pod.Node.StateDir)
	if err != nil || !strings.Contains(seen, pod.Volume.ID()) || strings.Contains(seen, secret) {
		t.Errorf("the node's command lines and state lack the volume or have the key (%v)", err)
	}
}

func TestARequestsSecretsAreUsedForIt(t *testing.T) {
	t.Parallel()
	key, err := env.NewKey(h.Context(t), h.Name("tenant"), lab.MonCaps, lab.OSDCaps("rbd-a"))
	h.Must(t, err)
	claim := blockClaim()
	claim.Secrets = map[string]string{"adminID": " client." + key.UserID + "\r\n", "adminKey": key.UserKey + "\n"}
	_, err = env.TryCreate(t, claim)
	h.WantCode(t, err, codes.PermissionDenied, "client."+key.UserID, "profile rbd")
	claim.Parameters = map[string]string{"pool": "rbd-a"}
	v, data := filled(t, claim)
	wantData(t, v, data)
}

func TestTheNodeLimitFreesUp(t *testing.T) {
	t.Parallel()
	small := h.Name("small")
	env.Extra(t, lab.Driver{Name: small, Node: true, Args: []string{"--max-volumes=1"}})
	about, err := env.NodeService(small).NodeGetInfo(h.Context(t), &csi.NodeGetInfoRequest{})
	if err != nil || about.GetMaxVolumesPerNode() != 1 {
		t.Fatalf("NodeGetInfo gave %v, %v", about, err)
	}
	first, second := env.Create(t, blockClaim()), env.Create(t, blockClaim())
	h.Must(t, first.Publish(small))
	h.Must(t, first.Publish(small))
	h.WantCode(t, second.Publish(small), codes.ResourceExhausted, small, "--max-volumes")
	h.Must(t, first.Unpublish(small))
	h.Must(t, second.Publish(small))
}
