package encryption

import (
	"bytes"
	"os"
	"testing"

	"google.golang.org/grpc/codes"

	h "github.com/palisade-csi/palisade/test/harness"
)

// wantRefusedUnchanged stages a volume that is published to the first node, and compares all that Ceph has of it.
func wantRefusedUnchanged(t *testing.T, v *h.Volume, code codes.Code, phrases ...string) {
	t.Helper()
	record, key, image := v.Record().Stored(), wrappedKey(t, v), export(t, v.Image())
	h.WantCode(t, v.Stage(nodeA), code, phrases...)
	if v.Record().Stored() != record || wrappedKey(t, v) != key || !bytes.Equal(export(t, v.Image()), image) {
		t.Error("the refused staging has changed the volume")
	}
}

func TestAWrongOrMissingKeyIsRefusedAndChangesNothing(t *testing.T) {
	blank := env.Create(t, block())
	h.Must(t, blank.Publish(nodeA))
	wantRefusedUnchanged(t, blank.WithNodeSecrets(), codes.FailedPrecondition, "node-stage-secret-name")
	wantRefusedUnchanged(t, blank.WithNodeSecrets(current, "\n"), codes.FailedPrecondition, "no Secret with")

	v, data := filled(t, block())
	h.Must(t, v.Publish(nodeA))
	wantRefusedUnchanged(t, v.WithNodeSecrets(current, "a wrong passphrase"), codes.FailedPrecondition, v.Image(), "unwraps its key")
	own := wrappedKey(t, v)
	setKey := func(key string) { env.Run(t, "rbd", "image-meta", "set", v.Image(), "palisade.rbd.csi/key", key) }
	setKey(own[:len(own)/2])
	wantRefusedUnchanged(t, v, codes.FailedPrecondition, "damaged")
	env.Run(t, "rbd", "image-meta", "remove", v.Image(), "palisade.rbd.csi/key")
	wantRefusedUnchanged(t, v, codes.FailedPrecondition, "has lost the metadata", "never formats")

	// Another volume's key unwraps, and only the header can tell.
	other, _ := filled(t, block())
	setKey(wrappedKey(t, other))
	image := export(t, v.Image())
	for _, mounter := range []string{"fuse", "krbd"} {
		h.WantCode(t, on(v, mounter).Stage(nodeA), codes.FailedPrecondition, "does not take the key")
	}
	if !bytes.Equal(export(t, v.Image()), image) {
		t.Error("the image has changed")
	}

	setKey(own)
	v.WithNodeSecrets(current, "\ufeff"+h.Passphrase+"\r\n").Attach(nodeA).Want(0, data)
	wantNowhere(t, "a wrong passphrase")
}

func TestWhatWouldMixPlainAndEncryptedIsRefused(t *testing.T) {
	h.Must(t, os.WriteFile(kmsFile(), []byte(`{"theirs": {"encryptionKMSType": "metadata"},
		"aws": {"encryptionKMSType": "aws-metadata"},
		"vault": {"encryptionKMSType": "vault-transit", "vaultAddress": "http://127.0.0.1:1", "vaultTransitKey": "k"}}`), 0o644))
	plain, secret := env.Create(t, h.Claim{}), env.Create(t, files())
	with := func(name, value string) h.Claim {
		return h.Claim{Parameters: map[string]string{name: value}}.Encrypted()
	}
	toVault := with("encryptionKMSID", "vault")
	toVault.FromVolume = secret.ID()
	striped := with("stripeCount", "3")
	striped.Parameters["stripeUnit"] = "65536"
	claims := map[string]h.Claim{
		"is encrypted, and this class is not": {FromSnapshot: secret.TakeSnapshot().GetSnapshotId()},
		"this class is encrypted":             h.Claim{FromVolume: plain.ID()}.Encrypted(),
		"wrapped by a Secret's passphrase":    toVault,
		`which has ["aws" "theirs" "vault"]`:  with("encryptionKMSID", "valut"),
		"allowed are vault-transit":           with("encryptionKMSID", "aws"),
		"no fscrypt":                          with("encryptionType", "file"),
		"objectSize times stripeCount":        striped,
	}
	for phrase, claim := range claims {
		claim.Name = h.Name("refused")
		_, err := env.TryCreate(t, claim)
		h.WantCode(t, err, codes.InvalidArgument, phrase)
		env.WantGone(t, claim.Name)
	}
	if count := len(plain.Record().Snapshots) + len(secret.Record().Snapshots); count != 1 {
		t.Errorf("the sources have %d snapshots", count)
	}

	// A class that comes from ceph-csi keeps working, and a repeated call must agree with the first.
	claim := with("encryptionKMSID", "theirs")
	claim.Name = h.Name("pvc")
	v, data := filled(t, claim)
	wantData(v, data)
	_, err := env.TryCreate(t, h.Claim{Name: claim.Name})
	h.WantCode(t, err, codes.AlreadyExists, "another class")
}
