package node

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

// A plugin must read what its predecessor wrote, and write what that could read after a rollback.
func TestTheStateFileKeepsItsFormat(t *testing.T) {
	const stored = `{"handle":"h","phase":"staged","stagingPath":"/s",` +
		`"access":{"mode":"SINGLE_NODE_WRITER","filesystem":"ext4"},"mountFlags":["noatime"],` +
		`"options":{"exclusivity":"node","mounter":"auto"},"mounter":"fuse","mapping":"palisade-1",` +
		`"ticket":{"Node":"node-1","Epoch":2,"Retired":1},"address":"10.0.0.1:0/1","device":"loop3",` +
		`"targets":[{"path":"/t","pod":"a/b","readOnly":true,"ready":true,"stale":true}],` +
		`"promised":true,"replay":true,"fenced":true,"key":{"cluster":"c","user":"u","digest":"d","own":true},` +
		`"growthFailure":"g","folder":"/f"}`
	root := t.TempDir()
	folder, err := openTestState(t, root, "1")
	must(t, err)
	path := filepath.Join(root, "boot-1", volume.Digest("h")+".json")
	must(t, os.WriteFile(path, []byte(stored), 0o600))
	a, err := folder.load("h")
	must(t, errors.Join(err, folder.forget("h")))
	must(t, folder.save(a))
	if saved, err := os.ReadFile(path); string(saved) != stored {
		t.Errorf("saved %s, %v", saved, err)
	}
}

func TestARebootDropsTheStateAndKeepsTheMachine(t *testing.T) {
	root := t.TempDir()
	must(t, os.Mkdir(filepath.Join(root, "boot-1"), 0o700))
	must(t, os.WriteFile(filepath.Join(root, "machine"), []byte("token"), 0o600))
	folder, err := openTestState(t, root, "2")
	must(t, err)
	if boots, _ := filepath.Glob(root + "/boot-*"); len(boots) != 1 || folder.boot.Machine != "token" {
		t.Errorf("got %q and %+v", boots, folder.boot)
	}
	expect(t, errorOf(openTestState(t, root, "2")), "", "another node plugin is using it")
	expect(t, errorOf(openTestState(t, t.TempDir(), "a b")), volume.ErrInvalid, "the boot id")
}

func TestADamagedStateFileCountsAsLost(t *testing.T) {
	s := newTestService(t, stagedAt("/staging"))
	must(t, os.WriteFile(s.state.path("damaged"), []byte("{"), 0o600))
	if all, err := s.state.readAttachments(); len(all) != 1 || !errors.Is(err, errDamagedState) {
		t.Errorf("got %d attachments, %v", len(all), err)
	}
	must(t, s.operate(t.Context(), "damaged", nil, func(o *operation) error {
		if o.attached != nil {
			t.Errorf("got %+v", o.attached)
		}
		return nil
	}))
}
