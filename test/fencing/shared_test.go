package fencing

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/test/harness"
)

func TestReadersAreFencedAloneAndNeverBesideAWriter(t *testing.T) {
	t.Parallel()
	for _, form := range []string{block, ext4} {
		t.Run(form, func(t *testing.T) {
			takeTurn(t)
			writing := use(t, create(t, form), steadyA)
			reading := writing.As(claimOf(form, harness.ROX).Capability)
			wantInUse(t, reading.Publish(steadyB), reading, steadyA)
			writing.pod.Detach()
			before := checksum(t, reading)

			a, b := reading.Attach(steadyA), reading.Attach(steadyB)
			clientA, clientB := recordedClient(t, reading, steadyA), recordedClient(t, reading, steadyB)
			for _, pod := range []*harness.Pod{a, b} {
				pod.Want(0, writing.data)
				if pod.Write(0, harness.Random(pageSize)) == nil {
					t.Fatalf("the reader on %s could write", pod.Node.Name)
				}
			}
			wantNoLock(t, reading)

			harness.Must(t, reading.Unpublish(steadyA))
			wantFenced(t, reading, clientA)
			wantNotFenced(t, clientB)
			wantHolders(t, reading, steadyB+":granted")
			wantIOError(t, errorOf(a.Read(0, pageSize)))
			b.Want(0, writing.data)
			wantInUse(t, writing.Publish(steadyA), reading, steadyB, clientB)

			a.Detach()
			b.Detach()
			wantNotFenced(t, clientB)
			wantChecksum(t, reading, before)
			use(t, writing.Volume, steadyB).wantWorking(t)
		})
	}
}

func TestSharedBlockHoldersAreFencedAlone(t *testing.T) {
	takeTurn(t)
	v := env.Create(t, claimOf(block, harness.RWX))
	a, b := v.Attach(steadyA), v.Attach(steadyB)
	clientA, clientB := recordedClient(t, v, steadyA), recordedClient(t, v, steadyB)
	b.Want(0, a.Fill(0))
	data := b.Fill(0)
	a.Want(0, data)
	wantNoLock(t, v)
	w := startWriter(t, b)

	harness.Must(t, v.Unpublish(steadyA))
	wantFenced(t, v, clientA)
	wantNoWrite(t, a)
	harness.WantCode(t, v.Stage(steadyA), codes.FailedPrecondition, steadyB)
	wantInUse(t, v.Delete(), v, steadyB, clientB)
	b.Want(0, data)

	// The fenced node joins again beside the other, on a new client.
	a = v.Attach(steadyA)
	w.stop(t)
	w.wantKept(t, a)
	wantNotFenced(t, clientB)
	clientA = recordedClient(t, v, steadyA)

	// An empty node id means every holder.
	harness.Must(t, v.Unpublish(""))
	wantHolders(t, v)
	for client, pod := range map[string]*harness.Pod{clientA: a, clientB: b} {
		wantFenced(t, v, client)
		wantNoWrite(t, pod)
	}
}
