package fencing

import (
	"bytes"
	"testing"

	"github.com/ceph/go-ceph/rbd"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/test/harness"
)

func TestVolumeInUseIsNotDeleted(t *testing.T) {
	takeTurn(t)
	v := create(t, ext4)
	harness.Must(t, v.Publish(steadyA))
	wantInUse(t, v.Delete(), v, steadyA, "no client")
	held := use(t, v, steadyA)
	wantInUse(t, v.Delete(), v, steadyA, held.client)
	held.wantWorking(t)

	held.pod.Detach()
	harness.Must(t, v.Delete())
	if _, err := rbd.OpenImageReadOnly(poolOf(t, v), v.GetVolumeContext()["imageName"], rbd.NoSnapshot); err == nil {
		t.Fatal("the image is still there")
	}
}

func TestDamagedFilesystemIsNeverFormatted(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, form string
		offset     int64
		damage     []byte
		cause      string
	}{
		{"ext4 whose start is zeroed", ext4, 0, make([]byte, harness.MiB), "never formats over data"},
		{"XFS whose start is zeroed", xfs, 0, make([]byte, harness.MiB), "never formats over data"},
		{"ext4 with a bad superblock", ext4, 1024 + 64, bytes.Repeat([]byte{0xff}, 512), "damaged"},
		{"XFS with a bad superblock", xfs, 64, bytes.Repeat([]byte{0xff}, 256), "mount"},
	} {
		t.Run(c.name, func(t *testing.T) {
			takeTurn(t)
			held := use(t, create(t, c.form), steadyA)
			held.pod.Detach()
			v := held.Volume
			intact := readImage(t, v, c.offset, len(c.damage))
			writeImage(t, v, c.offset, c.damage)
			damaged := checksum(t, v)

			harness.Must(t, v.Publish(steadyB))
			for range 2 {
				harness.WantCode(t, v.Stage(steadyB), codes.FailedPrecondition, v.Image(), c.cause)
			}
			wantChecksum(t, v, damaged)
			wantNoLock(t, v)
			wantNothingLeft(t, v, steadyB)

			writeImage(t, v, c.offset, intact)
			v.Attach(steadyB).Want(0, held.data)
		})
	}
}

// Its first MiB is all zeroes, as a blank volume's is.
func TestVolumeUsedAsBlockIsNeverFormatted(t *testing.T) {
	takeTurn(t)
	v := create(t, block)
	pod := v.Attach(steadyA)
	data := pod.Fill(2)
	pod.Detach()
	before := checksum(t, v)

	mounted := v.As(harness.Filesystem(harness.RWO, ext4))
	harness.Must(t, mounted.Publish(steadyA))
	harness.WantCode(t, mounted.Stage(steadyA), codes.FailedPrecondition, "never formats over data")
	harness.Must(t, mounted.Unpublish(steadyA))
	wantChecksum(t, v, before)
	v.Attach(steadyB).Want(2, data)
}

func TestRecordThatCannotBeReadIsARefusal(t *testing.T) {
	takeTurn(t)
	held := use(t, create(t, block), steadyA)
	intact := storedRecord(t, held.Volume)
	changed := func(from, to string) []byte { return bytes.Replace(intact, []byte(from), []byte(to), 1) }
	for _, c := range []struct {
		name  string
		rec   []byte
		cause string
	}{
		{"cut short", intact[:len(intact)/2], "unreadable"},
		{"empty object", []byte("{}"), "unreadable"},
		{"unknown state", changed(`"granted"`, `"lent"`), "lent"},
		{"newer", changed(`"format":`, `"format":99`), "upgrade"},
	} {
		t.Run(c.name, func(t *testing.T) {
			v := held.In(t)
			storeRecord(t, v, c.rec)
			for _, err := range []error{
				v.Publish(steadyB), v.Publish(steadyA), v.Unpublish(steadyA), v.Delete(), v.Expand(32 * harness.MiB),
				v.Stage(steadyB), v.NodePublish(steadyA, "second"),
			} {
				harness.WantCode(t, err, codes.FailedPrecondition, c.cause)
			}
			if got := storedRecord(t, v); !bytes.Equal(got, c.rec) {
				t.Fatalf("the record was changed to %s", got)
			}
		})
		held.wantWorking(t)
	}
	storeRecord(t, held.Volume, intact)
	harness.Must(t, held.Unpublish(steadyA))
	held.moveTo(t, steadyB).wantWorking(t)
}
