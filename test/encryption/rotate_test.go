package encryption

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	h "github.com/palisade-csi/palisade/test/harness"
)

func TestAPassphraseIsRotatedUnderPodsAndAnInterruptionLosesNothing(t *testing.T) {
	const old, fresh, foreign = "the old passphrase", "the new passphrase", "another tenant's"
	create := func(claim h.Claim, passphrase string) *h.Volume {
		return env.Create(t, claim).WithNodeSecrets(current, passphrase)
	}
	inUse, deleted, other := create(block(), old), create(block(), old), create(block(), foreign)
	pod := inUse.Attach(nodeA)
	data, otherData := pod.Fill(0), other.Attach(nodeA).Fill(0)
	deletedPod := deleted.Attach(nodeB)
	deletedData := deletedPod.Fill(0)
	deletedPod.Detach()
	restore := block()
	restore.FromSnapshot = deleted.TakeSnapshot().GetSnapshotId()
	h.Must(t, deleted.Delete())

	_, err := keys(t, "rotate", "--yes", secretDir(t, current, fresh, previous, "a slip of the finger"))
	wantFailure(t, err, "unwraps its key")
	_, err = keys(t, "rotate", "--yes")
	wantFailure(t, err, "--secret")

	// A rotation is one write for each volume, so one that was interrupted has done some of them.
	both := secretDir(t, current, fresh, previous, old)
	mustKeys(t, "rotate", "--yes", both, inUse.ID())
	wantData(env.Create(t, restore).WithNodeSecrets(current, fresh, previous, old), deletedData)
	before := wrappedKey(t, other)
	// With no Kubernetes to say whose that one is, the old passphrase may have been mistyped.
	_, err = keys(t, "rotate", "--yes", both)
	wantFailure(t, err, other.Image()+" was left out, so keep the old passphrase")
	if wrappedKey(t, other) != before {
		t.Error("the key of another passphrase has changed")
	}
	other.Pod(nodeA, "pod").Want(0, otherData)
	mustKeys(t, "rotate", "--yes", secretDir(t, current, fresh, previous, foreign), other.ID())
	if plan := mustKeys(t, "rotate", "--yes", both); !strings.Contains(plan, "nothing to do") {
		t.Errorf("a third run was: %s", plan)
	}

	pod.Want(1, pod.Fill(1))
	pod.Detach()
	wantData(inUse.WithNodeSecrets(current, fresh), data)
	wantData(env.Create(t, restore).WithNodeSecrets(current, fresh), deletedData)
	h.Must(t, inUse.Publish(nodeA))
	h.WantCode(t, inUse.Stage(nodeA), codes.FailedPrecondition, "unwraps its key")
	wantNowhere(t, old, fresh, foreign)
}
