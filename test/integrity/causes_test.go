package integrity

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

// Not parallel: it takes a pool down.
func TestPoolThatIsDownHoldsUpNoOther(t *testing.T) {
	v := env.Create(t, blockClaim())
	snapshot, err := v.Snapshot(h.Name("snapshot"))
	h.Must(t, err)
	restored := env.Create(t, h.Claim{Size: v.GetCapacityBytes(), Capability: v.Capability, FromSnapshot: snapshot.GetSnapshotId()})
	// Librbd reads only the pools that its key can.
	key, err := env.NewKey(h.Context(t), h.Name("wide"), lab.MonCaps, "profile rbd")
	h.Must(t, err)
	own, err := env.Key(lab.Controller)
	h.Must(t, errors.Join(err, env.SetKey(lab.Controller, key)))
	defer func() { h.Must(t, env.SetKey(lab.Controller, own)) }()

	set := func(name, value string) {
		env.Run(t, "ceph", "osd", "pool", "set", "rbd-b", name, value, "--yes-i-really-mean-it")
	}
	set("size", "2")
	defer set("size", "1")
	set("min_size", "2") // the lab has one OSD
	h.Must(t, errors.Join(env.DeleteSnapshot(t, v.Controller, snapshot.GetSnapshotId()), restored.Delete(), v.Delete()))
	h.Eventually(t, "the images to be purged", func() error {
		if trash := env.Run(t, "rbd", "trash", "ls", "rbd"); strings.Contains(trash, h.Traces(v)[0]) {
			return errors.New("the trash has " + trash)
		}
		return nil
	})
}

func TestFullPoolIsNamed(t *testing.T) {
	t.Parallel()
	const pool = "rbd-a"
	idle, busy := env.Create(t, inPool(pool, blockClaim())), env.Create(t, inPool(pool, blockClaim()))
	pod := idle.Attach(node1)
	data := pod.Fill(0)
	pod.Detach()
	writer := busy.Attach(node3)
	writer.Fill(0)
	setQuota := func(objects string) { env.Run(t, "ceph", "osd", "pool", "set-quota", pool, "max_objects", objects) }
	setQuota("1")
	defer setQuota("0")
	busy.WantHealth("PoolFull")

	h.Must(t, idle.Publish(node2))
	h.WantCode(t, idle.Stage(node2), codes.ResourceExhausted, "the pool is full", pool, "quota")
	if record := idle.Record(); record.Holders[0].Client != nil || len(record.PendingFences) > 0 {
		t.Errorf("the refusal left a client to fence: %+v", record)
	}
	h.Must(t, idle.Unpublish(node2))
	reader := idle.As(h.Block(h.ROX)).Attach(node2)
	reader.Want(0, data)
	reader.Detach()

	written := make(chan error, 1)
	go func() { written <- writer.Write(1, data) }()
	writer.WantHealth("PoolFull", "IOStalled")
	wantShown(t, busy, "PoolFull", "the pool is full")
	wantShown(t, busy, "IOStalled", "writes have waited for Ceph")
	setQuota("0")
	h.Must(t, <-written)
	writer.Want(1, data)
	writer.WantHealth()
	idle.Attach(node2).Want(0, data)
}

func newUser(t *testing.T) lab.Key {
	t.Helper()
	key, err := env.NewKey(h.Context(t), h.Name("user"), lab.MonCaps, lab.OSDCaps(lab.Pools()...))
	h.Must(t, err)
	return key
}

func secretsOf(key lab.Key) map[string]string {
	return map[string]string{"userID": key.UserID, "userKey": key.UserKey}
}

// Not parallel: it restarts the monitor, so that each client must log in again.
func TestRotatedSecret(t *testing.T) {
	old := newUser(t)
	v := env.Create(t, h.Claim{Secrets: secretsOf(old)})
	pod := v.Attach(node1)
	data := pod.Fill(0)
	v.Secrets = secretsOf(newUser(t))
	env.Run(t, "ceph", "auth", "rm", "client."+old.UserID)
	env.Break(t, lab.Restart, lab.Mon)

	// NodePublishVolume brings no secrets.
	h.Eventually(t, "a second pod to start", func() error {
		err := v.NodePublish(node1, "second")
		if status.Code(err) != codes.Unavailable { // as while the plugin finds the monitor again
			h.Must(t, err)
		}
		return err
	})
	pod.WantHealth("KeyGone")
	wantShown(t, v, "KeyGone", "no longer accepts the key of client."+old.UserID)
	h.Must(t, v.NodeUnpublish(node1, "second"))
	pod.Detach()
	pod = v.Attach(node1)
	pod.Want(0, data)
	pod.WantHealth()
}

func TestRotatedDriverKey(t *testing.T) {
	t.Parallel()
	name, old := h.Name("rotating"), newUser(t)
	env.Extra(t, lab.Driver{Name: name, Node: true, Key: old})
	v := env.Create(t, blockClaim())
	pod := v.Attach(name)
	pod.WantHealth()
	h.Must(t, env.SetKey(name, newUser(t)))
	pod.WantHealth("KeyReplaced")
	env.Run(t, "ceph", "auth", "rm", "client."+old.UserID)
	pod.WantHealth("KeyGone")
	pod.Detach()
	v.Attach(name).WantHealth()
}

// Not parallel: it blocklists a node.
func TestBlocklistedHostIsNamed(t *testing.T) {
	wholeHost := env.Address(node3).String() + "/32"
	wantReason := func(want string) {
		h.Eventually(t, fmt.Sprintf("the node to report %q", want), func() error {
			health, err := env.NodeService(node3).NodeGetStorageHealth(h.Context(t), &csi.NodeGetStorageHealthRequest{})
			got := ""
			for _, backend := range health.GetBackendHealth() {
				got += backend.GetReason()
			}
			if err == nil && got != want {
				return fmt.Errorf("it reports %v", health)
			}
			return err
		})
	}
	env.Run(t, "ceph", "osd", "blocklist", "range", "add", wholeHost)
	defer wantReason("")
	defer env.Run(t, "ceph", "osd", "blocklist", "range", "rm", wholeHost)
	wantReason("HostBlocklisted")
	wantSaid(t, "doctor", node3, wholeHost, "covers its whole host")
}
