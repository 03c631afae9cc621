package encryption

import (
	"errors"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

func killWhileStaging(t *testing.T, v *h.Volume, failpoint string) {
	t.Helper()
	h.Must(t, v.Publish(nodeA))
	env.KillAt(t, nodeA, failpoint)
	if v.Stage(nodeA) == nil {
		t.Fatal("the staging did not reach " + failpoint)
	}
	env.AwaitDeath(t, nodeA)
}

func wantNoDMCrypt(t *testing.T, node string) {
	t.Helper()
	if devices := run(t, node, "sh", "-c", "cat /sys/block/dm-*/dm/name 2>/dev/null; true"); strings.Contains(devices, "palisade-") {
		t.Errorf("%s still has %s", node, devices)
	}
}

func TestANodeThatDiesAtEachStepOfTheFirstStagingLeavesAVolumeThatStages(t *testing.T) {
	steps := []string{"keyed", "begun", "client", "registered", "mapped", "encrypting", "encrypted", "decrypted", "formatting", "formatted", "used", "mounted"}
	for _, step := range steps {
		t.Run(step, func(t *testing.T) {
			v := env.Create(t, files())
			killWhileStaging(t, v, "stage."+step)
			env.Break(t, lab.Restart, nodeA)
			pod := v.Attach(nodeA)
			data := pod.Fill(0)
			pod.Detach()
			wantNoDMCrypt(t, nodeA)
			wantData(v, data)
		})
	}
}

func TestHalfAHeaderIsWrittenAgainOnAnotherNodeAndInACopy(t *testing.T) {
	v := env.Create(t, block())
	killWhileStaging(t, v, "stage.encrypted")
	env.Break(t, lab.Kill, nodeA)
	h.Must(t, v.Unpublish(nodeA))
	// Both copies of the header's metadata are in the first object.
	prefix := h.Query[struct {
		Prefix string `json:"block_name_prefix"`
	}](t, env, "rbd", "info", v.Image()).Prefix
	env.Run(t, "rados", "--pool=rbd", "truncate", prefix+".0000000000000000", "2048")

	claim := block()
	claim.FromVolume = v.ID()
	for _, each := range []*h.Volume{env.Create(t, claim), v} {
		pod := on(each, lab.Fuse).Attach(nodeB)
		pod.Want(0, pod.Fill(0))
	}
	env.Break(t, lab.Restart, nodeA)
}

func TestACopyOfABlankVolumeHasItsOwnHeader(t *testing.T) {
	claim := files()
	claim.FromVolume = env.Create(t, files()).ID()
	v, data := filled(t, claim)
	wantData(on(v, lab.Fuse), data)
}

func TestAFencedVolumeIsStagedAfreshWithTheKeyInMemory(t *testing.T) {
	v := env.Create(t, files())
	old := v.Attach(nodeA)
	data := old.Fill(0)
	regrant := func() { h.Must(t, errors.Join(v.Unpublish(nodeA), v.Publish(nodeA))) }
	regrant()
	h.Must(t, v.WithNodeSecrets().NodePublish(nodeA, "next"))
	v.Pod(nodeA, "next").Want(0, data)
	if old.Write(1, data) == nil {
		t.Error("the fenced pod could write")
	}

	// A new plugin has no key, and the mapping goes on.
	env.Break(t, lab.Restart, nodeA)
	v.Pod(nodeA, "next").Want(1, v.Pod(nodeA, "next").Fill(1))
	regrant()
	h.WantCode(t, v.WithNodeSecrets().NodePublish(nodeA, "last"), codes.FailedPrecondition, "no Secret with encryptionPassphrase", "stages it again")
	h.Must(t, v.NodePublish(nodeA, "last"))
	v.Pod(nodeA, "last").Want(0, data)
	for _, pod := range []string{"pod", "next", "last"} {
		h.Must(t, v.NodeUnpublish(nodeA, pod))
	}
	h.Must(t, v.Unstage(nodeA))
	wantNoDMCrypt(t, nodeA)
}

func TestANodeThatHasLostItsStateStillUnstages(t *testing.T) {
	v := env.Create(t, files())
	pod := v.Attach(nodeA)
	data := pod.Fill(0)
	h.Must(t, env.StopDriver(h.Context(t), nodeA))
	run(t, nodeA, "sh", "-c", `rm "$0"/boot-*/*.json`, pod.Node.StateDir)
	env.Break(t, lab.Restart, nodeA)
	h.WantCode(t, v.Unstage(nodeA), codes.FailedPrecondition, "still mounted at "+pod.Path)
	pod.Detach()
	wantNoDMCrypt(t, nodeA)
	wantData(v, data)
}
