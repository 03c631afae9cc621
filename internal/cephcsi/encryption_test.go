package cephcsi

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/volume"
)

func keyWrappedWith(t *testing.T, passphrase volume.Passphrase) string {
	t.Helper()
	sealer, err := cipherFor(passphrase, handle)
	if err != nil {
		t.Fatal(err)
	}
	nonce := make([]byte, sealer.NonceSize())
	stored, err := json.Marshal(wrappedKey{Sealed: sealer.Seal(nil, nonce, []byte("key"), nil), Nonce: nonce})
	if err != nil {
		t.Fatal(err)
	}
	return string(stored)
}

func TestEachKindOfEncryptionIsTakenOrNamed(t *testing.T) {
	stored := keyWrappedWith(t, "words")
	for _, test := range []struct {
		journaled *entry
		metadata  map[string]string
		want      string
	}{
		{nil, nil, "{  { }} <nil>"},
		{nil, map[string]string{encryptedEntry: "encrypted"}, "{default }} <nil>"},
		{&entry{KMS: "k"}, map[string]string{keyEntry: stored}, "{metadata "},
		{&entry{KMS: "k"}, map[string]string{"." + keyEntry: stored}, "which a copy would lose"},
		{nil, map[string]string{encryptedEntry: "encrypted", keyEntry: stored}, "which a static PV lacks"},
		{&entry{KMS: "vault-test"}, nil, `the KMS "vault-test"`},
		{&entry{KMS: "default", Fscrypt: true}, nil, "fscrypt"},
	} {
		if got := fmt.Sprintln((&Volume{entry: test.journaled}).encryptionOf("image", test.metadata)); !strings.Contains(got, test.want) {
			t.Errorf("%+v with %v gave %s, want %q", test.journaled, test.metadata, got, test.want)
		}
	}
}

func TestAnEncryptedVolumeMovesOnlyWithASecretThatOpensIt(t *testing.T) {
	key := lockedKey{volume.CephCSIKey{Type: volume.KeyInMetadata, Salt: handle}, keyWrappedWith(t, "words")}
	for name, want := range map[string]string{
		"right": "<nil> []", "wrong": "does not unwrap", "empty": "has no passphrase", "login": "has a key for Ceph too",
	} {
		c := newCluster()
		c.key, c.secrets = key, map[string]map[string]string{
			"right": {volume.PassphraseEntry: "words"}, "wrong": {volume.PassphraseEntry: "words\n"}, "empty": {},
			"login": {volume.PassphraseEntry: "words", "userID": "theirs"},
		}
		secret := &corev1.SecretReference{Namespace: "default", Name: name}
		_, err := c.adopt(t.Context(), AdoptRequest{PVC: "default/data", Secret: secret})
		if got := fmt.Sprint(err, c.warnings); !strings.Contains(got, want) {
			t.Errorf("the Secret %s gave %s, want %q", name, got, want)
		}
		if moved := *c.pv.Spec.CSI.NodeStageSecretRef == *secret; moved != (err == nil) || err != nil && len(c.writes) > 0 {
			t.Errorf("the Secret %s gave %v, the writes %v and the PV %v", name, err, c.writes, c.pv.Spec.CSI)
		}
	}
}
