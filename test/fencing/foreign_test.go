package fencing

import (
	"bytes"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/ceph/go-ceph/rados"
	"github.com/ceph/go-ceph/rbd"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// foreigner is a client that is not the driver's.
type foreigner struct {
	address string
	// named is what else a refusal must say about it.
	named []string
	leave func()
}

// openByHand opens the image on a new client, as another driver or QEMU would.
func openByHand(t *testing.T, v *harness.Volume) (*rados.IOContext, *rbd.Image, foreigner) {
	t.Helper()
	conn, err := connect()
	harness.Must(t, err)
	t.Cleanup(conn.Shutdown)
	pool := openPool(t, conn, "rbd")
	image, err := rbd.OpenImage(pool, v.GetVolumeContext()["imageName"], rbd.NoSnapshot)
	harness.Must(t, err)
	leave := sync.OnceFunc(func() { harness.Must(t, image.Close()) })
	t.Cleanup(leave)
	watchers, err := image.ListWatchers()
	if err != nil || len(watchers) != 1 {
		t.Fatalf("the image has the watchers %v (error: %v), want one", watchers, err)
	}
	return pool, image, foreigner{address: watchers[0].Addr, leave: leave}
}

func watchByHand(t *testing.T, v *harness.Volume) foreigner {
	_, _, client := openByHand(t, v)
	client.named = []string{"watching, no lock"}
	return client
}

// mapByHand writes to the image through the data path under test.
func mapByHand(t *testing.T, v *harness.Volume) foreigner {
	if env.Options.Mounter != lab.KRBD {
		_, image, client := openByHand(t, v)
		harness.Must(t, errorOf(image.WriteAt(harness.Random(pageSize), harness.SlotSize)))
		client.named = []string{v.Locks()[0].ID}
		return client
	}
	// On a node that has had the volume through the driver, which must not take this mapping for its own.
	rbdOnNode := func(arguments ...string) string {
		output, err := env.Node(steadyA).Run(harness.Context(t), append([]string{"rbd", "--conf", env.CephConf()}, arguments...)...)
		harness.Must(t, err)
		return strings.TrimSpace(output)
	}
	device := rbdOnNode("map", "-o", "noudev,noshare", v.Image())
	return foreigner{address: lockHolder(t, v, steadyA), named: []string{v.Locks()[0].ID}, leave: func() { rbdOnNode("unmap", "-o", "noudev", device) }}
}

func lockByHand(t *testing.T, v *harness.Volume) foreigner {
	env.Run(t, "rbd", "lock", "add", v.Image(), "backup-job")
	lock := v.Locks()[0]
	return foreigner{address: lock.Address, named: []string{`lock id "backup-job"`}, leave: func() {
		// "rbd lock rm" would blocklist the locker too.
		harness.Must(t, errorOf(poolOf(t, v).BreakLock(headerOf(v), "rbd_lock", lock.Locker, lock.ID)))
	}}
}

func TestForeignClientIsNamedAndNeverFenced(t *testing.T) {
	t.Parallel()
	for name, arrive := range map[string]func(*testing.T, *harness.Volume) foreigner{
		"mapping": mapByHand, "watcher": watchByHand, "advisory lock": lockByHand,
	} {
		t.Run(name, func(t *testing.T) {
			takeTurn(t)
			earlier := use(t, create(t, block), steadyA)
			earlier.pod.Detach()
			v := earlier.Volume

			// It comes between a publish and the staging.
			harness.Must(t, v.Publish(steadyA))
			client := arrive(t, v)
			named := append([]string{client.address, "not Palisade's", "palisade release"}, client.named...)
			harness.WantCode(t, v.Stage(steadyA), codes.FailedPrecondition, named...)
			awaitHealth(t, v, client.address)
			harness.Must(t, v.Unpublish(steadyA))
			for _, err := range []error{v.Publish(steadyA), v.Publish(steadyB), v.Delete()} {
				harness.WantCode(t, err, codes.FailedPrecondition, named...)
			}
			wantHolders(t, v)
			wantNotFenced(t, client.address)

			client.leave()
			v.Attach(steadyB).Want(0, earlier.data)
		})
	}
}

func TestLockOfABlocklistedForeignClientIsCleared(t *testing.T) {
	takeTurn(t)
	v := create(t, block)
	client := lockByHand(t, v)
	blockForAnHour(t, client.address)
	use(t, v, steadyA).wantWorking(t)
	wantFenced(t, v, client.address)
}

// The client here does what gives rbd-mirror away, to librbd too: it watches the image and the pool's rbd_mirroring.
func TestMirrorDaemonIsNotAUser(t *testing.T) {
	takeTurn(t)
	v := create(t, block)
	pool, image, client := openByHand(t, v)
	harness.WantCode(t, v.Publish(steadyA), codes.FailedPrecondition, client.address)

	harness.Must(t, pool.Create("rbd_mirroring", rados.CreateIdempotent))
	watch, err := pool.Watch("rbd_mirroring")
	harness.Must(t, err)
	go func() {
		for event := range watch.Events() {
			_ = event.Ack(nil) // one that does not answer is a mirror daemon all the same
		}
	}()
	held := use(t, v, steadyA)
	decrypt(t, v, image)
	mirrored := make([]byte, len(held.data))
	if _, err := image.ReadAt(mirrored, 0); err != nil || !bytes.Equal(mirrored, held.data) {
		t.Fatalf("the mirror does not read the pod's data (error: %v)", err)
	}
	harness.Must(t, held.Unpublish(steadyA))
	held.moveTo(t, steadyB).wantWorking(t)
	wantNotFenced(t, client.address)
	harness.Must(t, errors.Join(watch.Delete(), v.Unpublish(steadyB)))
}
