package keys

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAKeyThatANodeStoredUnwrapsWithItsPassphraseAlone(t *testing.T) {
	const passphrase, digest = "the passphrase of the fixture", "8e875e7ab53ca2912d76eeb27c3f3b1267558cc8a571a514c8f60984aa51ce18"
	stored, err := os.ReadFile("../state/testdata/0.2.0/key-passphrase.json")
	must(t, err)
	wrapped, err := volume.DecodeWrappedKey(string(stored))
	must(t, err)
	var wrapper Wrapper
	for name, test := range map[string]struct {
		secret Secret
		want   error
	}{
		"as it is":     {Secret{Passphrase: passphrase}, nil},
		"from a file":  {Secret{Passphrase: "\ufeff" + passphrase + "\r\n"}, nil},
		"the previous": {Secret{Passphrase: "newer", Previous: passphrase}, nil},
		"another":      {Secret{Passphrase: "newer"}, ErrWrongPassphrase},
		"a blank one":  {Secret{Passphrase: "\n"}, ErrNoPassphrase},
	} {
		key, err := wrapper.unwrap(t.Context(), wrapped, test.secret)
		isRight := fmt.Sprintf("%x", sha256.Sum256([]byte(key))) == digest
		if !errors.Is(err, test.want) || isRight != (test.want == nil) {
			t.Errorf("%s: got %v and the right key = %t, want %v", name, err, isRight, test.want)
		}
	}
	wrapped.Iterations = 1 << 40
	if _, err := wrapper.unwrap(t.Context(), wrapped, Secret{Passphrase: passphrase}); !errors.Is(err, volume.ErrDamagedKey) {
		t.Errorf("an endless derivation gave %v", err)
	}
}

func TestAKeyIsNeverPrinted(t *testing.T) {
	key := New()
	secret := Secret{Passphrase: key}
	if printed := fmt.Sprintf("%v %s %+v %#v %q", key, key, secret, secret, key); strings.Contains(printed, string(key)) {
		t.Errorf("it is in %s", printed)
	}
}

func kmsFileOf(t *testing.T, text string) KMSFile {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kms")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return KMSFile(path)
}

const transitEntry = "v:\n  encryptionKMSType: vault-transit\n  vaultAddress: https://vault:8200\n  vaultTransitKey: k\n"

func TestAKMSFileAsPeopleWriteItReadsLikeACleanOne(t *testing.T) {
	want := vaultEntry{Type: transitType, Address: "https://vault:8200", Path: "transit", Key: "k", AuthPath: "kubernetes"}
	for _, text := range []string{
		transitEntry,
		"\ufeff# a comment\r\n" + strings.ReplaceAll(transitEntry, "\n", " \r\n"),
		transitEntry + "  vaultAuthPath: /v1/auth/kubernetes/login\n  vaultTransitPath: /transit/\nother: {encryptionKMSType: kmip}",
		`{"v": {"encryptionKMSType": "vault-transit", "vaultAddress": "https://vault:8200\n", "vaultTransitKey": "k"}}`,
	} {
		if got, err := kmsFileOf(t, text).entry("v"); got != want || err != nil {
			t.Errorf("%q gave %+v and %v", text, got, err)
		}
	}
	if id, err := kmsFileOf(t, "v: {encryptionKMSType: metadata}").Resolve("v"); id != "" || err != nil {
		t.Errorf("the type metadata gave %q and %v, and not a Secret's passphrase", id, err)
	}
}

func TestABadKMSEntryIsRefusedWithItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                                    "is not in the Helm value encryption.kms",
		"v: [":                                "the KMS file",
		"v: {encryptionKMSType: vaulttokens}": "allowed are vault-transit and metadata",
		"v: {encryptionKMSType: metadata, secretName: theirs}":    "node-stage-secret-name",
		transitEntry + "  vaultRol: r":                            "vaultRol",
		transitEntry + "  vaultTransitPath: transit/../sys":       "vaultTransitPath",
		strings.Replace(transitEntry, "Key: k", "Key: a/b", 1):    "vaultTransitKey",
		strings.Replace(transitEntry, "https://", "", 1):          "vaultAddress",
		strings.Replace(transitEntry, "//", "//me:password1@", 1): "vaultAddress",
	} {
		_, err := kmsFileOf(t, text).Resolve("v")
		if message := fmt.Sprint(err); !errors.Is(err, volume.ErrRefused) || !strings.Contains(message, want) || strings.Contains(message, "password1") {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}
