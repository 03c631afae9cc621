package fencing

import (
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// Lengthening a short entry takes its removal, which only a controller may ask for.
func TestNodeStagesAgainWhenCephHadListedItsClientForAnHour(t *testing.T) {
	takeTurn(t)
	old := use(t, create(t, block), steadyA)
	blockForAnHour(t, old.client)
	wantNoWrite(t, old.pod)
	harness.Must(t, old.NodeUnpublish(steadyA, old.pod.Name))
	harness.Must(t, old.Unstage(steadyA))
	if client := recordedClient(t, old.Volume, steadyA); client != old.client {
		t.Fatalf("the record has the client %q, want the blocklisted %s", client, old.client)
	}

	// With no publish in between, at which a controller would fence.
	harness.Must(t, old.Stage(steadyA))
	wantFenced(t, old.Volume, old.client)
	old.Attach(steadyA).Want(0, old.data)
}

func TestNodesKeyCannotLiftOrShortenAFence(t *testing.T) {
	takeTurn(t)
	old := use(t, create(t, block), steadyA)
	harness.Must(t, old.Unpublish(steadyA))
	asNode := func(args ...string) error {
		login := []string{"ceph", "--id", lab.NodeUser, "--key=", "--keyfile", env.CredentialsDir(steadyA) + "/userKey"}
		_, err := env.Output(harness.Context(t), append(login, args...)...)
		return err
	}

	for _, command := range [][]string{
		{"osd", "blocklist", "rm", old.client},
		{"osd", "blacklist", "rm", old.client},
		{"auth", "get-key", "client." + lab.ControllerUser},
	} {
		if err := asNode(command...); err == nil || !strings.Contains(err.Error(), "EACCES") {
			t.Errorf("ceph %v gives %v, want it denied", command, err)
		}
	}
	// Ceph takes this, and keeps the first expiry.
	harness.Must(t, asNode("osd", "blocklist", "add", old.client, "1"))
	wantFenced(t, old.Volume, old.client)
	wantNoWrite(t, old.pod)
}
