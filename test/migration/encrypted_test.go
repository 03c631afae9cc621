package migration

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/scrypt"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/test/harness"
)

// theirPassphrase ends as one does that came from a file. For ceph-csi that is a part of it.
const theirPassphrase = "their passphrase\n"

// luksDisk returns an image as ceph-csi's node leaves it, with data in slot 0. Its sectors are 4096 bytes.
func luksDisk(t *testing.T, key string) (contents, data []byte) {
	t.Helper()
	plain, data := rawDisk(0)
	dir := t.TempDir()
	disk, keyFile := filepath.Join(dir, "disk"), filepath.Join(dir, "key")
	must(t, os.WriteFile(disk, append(plain, make([]byte, 32*harness.MiB)...), 0o600))
	must(t, os.WriteFile(keyFile, []byte(key), 0o600))
	env.Run(t, "cryptsetup", "reencrypt", "--encrypt", "--batch-mode", "--disable-locks", "--force-offline-reencrypt",
		"--reduce-device-size=32M", "--sector-size=4096", "--pbkdf-memory=32768", "--pbkdf-force-iterations=4", "--key-file", keyFile, disk)
	contents, err := os.ReadFile(disk)
	must(t, err)
	return contents[:size+16*harness.MiB], data
}

// encrypt marks a volume or snapshot as ceph-csi does. With the KMS "wrapping" it stores the key as the type metadata does.
func (m made) encrypt(t *testing.T, kind, kms, key string) {
	t.Helper()
	env.Run(t, "rados", "-p", m.pool, "setomapval", "csi."+kind+"."+m.uuid(), "csi.volume.encryptKMS", kms)
	env.Run(t, "rbd", "image-meta", "set", m.spec(), "rbd.csi.ceph.com/encrypted", "encrypted")
	if kms != "wrapping" {
		return
	}
	derived, err := scrypt.Key([]byte(theirPassphrase), []byte(m.handle), 32768, 8, 1, 32)
	must(t, err)
	blocks, err := aes.NewCipher(derived)
	must(t, err)
	sealer, err := cipher.NewGCM(blocks)
	must(t, err)
	nonce := harness.Random(12)
	stored, err := json.Marshal(map[string][]byte{"dek": sealer.Seal(nil, nonce, []byte(key), nil), "nonce": nonce})
	must(t, err)
	env.Run(t, "rbd", "image-meta", "set", m.spec(), "rbd.csi.ceph.com/dek", string(stored))
}

func TestAnEncryptedVolumeMovesAndKeepsItsHeader(t *testing.T) {
	t.Parallel()
	for kms, key := range map[string]string{"default": theirPassphrase, "wrapping": "a random key of theirs"} {
		contents, data := luksDisk(t, key)
		old := oldVolume(t, rook, contents)
		old.encrypt(t, "volume", kms, key)
		snapshot := old.derive(t, "snapshot")
		snapshot.encrypt(t, "snap", kms, key)
		v := old.pv(t, block).WithNodeSecrets("encryptionPassphrase", theirPassphrase)
		v.VolumeContext["encrypted"], v.VolumeContext["encryptionKMSID"] = "true", kms

		must(t, v.Publish(node1))
		harness.WantCode(t, v.WithNodeSecrets("encryptionPassphrase", "wrong").Stage(node1), codes.FailedPrecondition, "encryptionPassphrase")
		pod := v.Attach(node1)
		pod.Want(0, data)
		must(t, v.Expand(2*size))
		must(t, pod.Expand(2*size))
		later := pod.Fill(31)
		if sector, err := pod.Node.Run(harness.Context(t), "blockdev", "--getss", pod.Path); sector != "4096\n" {
			t.Errorf("the device has sectors of %q, %v", sector, err)
		}

		restored := env.Create(t, harness.Claim{FromSnapshot: snapshot.handle, Size: size, Capability: block}.Encrypted())
		restored.WithNodeSecrets("encryptionPassphrase", theirPassphrase).Attach(node2).Want(0, data)
		cloned := env.Create(t, harness.Claim{FromVolume: old.handle, Size: 2 * size, Capability: block}.Encrypted())
		cloned.WithNodeSecrets("encryptionPassphrase", theirPassphrase).Attach(node2).Want(31, later)
		pod.Detach()

		for _, pair := range [][2]string{{theirPassphrase, "older"}, {"newer", theirPassphrase}} {
			pod = v.WithNodeSecrets("encryptionPassphrase", pair[0], "previousEncryptionPassphrase", pair[1]).Attach(node1)
			pod.Want(31, later)
			pod.Detach()
		}

		// So ceph-csi can have it back.
		header := env.Run(t, "sh", "-c", `rbd export --no-progress "$0" - 2>/dev/null | head -c 1M`, old.spec())
		if !bytes.HasPrefix(contents, []byte(header)) || len(header) < harness.MiB/2 {
			t.Error("the header has changed")
		}
		dir := t.TempDir()
		must(t, os.WriteFile(filepath.Join(dir, "encryptionPassphrase"), []byte(theirPassphrase), 0o600))
		if _, err := env.Output(harness.Context(t), "palisade", "keys", "rotate", old.handle, "--secret-dir", dir, "--yes"); err == nil ||
			!strings.Contains(err.Error(), "form of ceph-csi") {
			t.Errorf("a rotation gave %v", err)
		}
		must(t, deleteSnapshot(t, snapshot.handle))
	}
}
