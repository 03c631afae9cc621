package encryption

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
	"github.com/palisade-csi/palisade/test/vault"
)

func TestVault(t *testing.T) {
	server := vault.Start(t, env.Command, env.Address(lab.ClientHost).String())
	configure := func(key string) {
		const entry = "vault:\n  encryptionKMSType: vault-transit\n  vaultAddress: %s\n  vaultTransitKey: %s\n"
		h.Must(t, os.WriteFile(kmsFile(), fmt.Appendf(nil, entry, server.URL, key), 0o644))
	}
	configure("volumes")
	nodes := server.NewToken()
	create := func(t *testing.T, claim h.Claim) *h.Volume {
		claim.Parameters["encryptionKMSID"] = "vault"
		return env.Create(t, claim).WithNodeSecrets(token, nodes+"\n")
	}
	v := create(t, block())
	pod := v.Attach(nodeA)
	data := pod.Fill(0)
	operator := secretDir(t, token, nodes, current, h.Passphrase)

	t.Run("a copy has the key", func(t *testing.T) {
		claim := block()
		claim.FromVolume = v.ID()
		wantData(create(t, claim), data)
	})

	t.Run("rotation", func(t *testing.T) {
		key := mustKeys(t, "export", v.ID(), operator)
		wantWrapping := func(phrase string) {
			t.Helper()
			if wrapped := wrappedKey(t, v); !strings.Contains(wrapped, phrase) || mustKeys(t, "export", v.ID(), operator) != key {
				t.Fatalf("the wrapped key is %s, want the same key with %s", wrapped, phrase)
			}
		}
		server.Run("write", "-f", "transit/keys/volumes/rotate")
		mustKeys(t, "rotate", "--yes", "--from-kms=vault", operator)
		server.Run("write", "transit/keys/volumes/config", "min_decryption_version=2")
		wantWrapping("vault:v2:")
		if plan := mustKeys(t, "rotate", "--yes", "--from-kms=vault", operator); !strings.Contains(plan, "nothing to do") {
			t.Errorf("a second run was: %s", plan)
		}
		server.Run("write", "-f", "transit/keys/volumes-next")
		configure("volumes-next")
		wantWrapping(`"vaultKey":"volumes"`)
		mustKeys(t, "rotate", "--yes", "--from-kms=vault", operator)
		wantWrapping(`"vaultKey":"volumes-next"`)
		mustKeys(t, "rotate", v.ID(), "--yes", "--from-kms=vault", "--to-kms=default", operator)
		wantWrapping(`"iterations"`)
		_, err := keys(t, "rotate", v.ID(), "--yes", "--to-kms=vault", secretDir(t, current, h.Passphrase))
		wantFailure(t, err, "nodes need a vaultToken")
		mustKeys(t, "rotate", v.ID(), "--yes", "--to-kms=vault", operator)
		wantWrapping(`"kms":"vault"`)
		wantNowhere(t, key, nodes)
	})

	blank := create(t, block())
	h.Must(t, blank.Publish(nodeA))
	wantRefusedUnchanged(t, blank.WithNodeSecrets(), codes.FailedPrecondition, "no Secret with vaultToken")
	wantRefusedUnchanged(t, blank.WithNodeSecrets(token, "a-wrong-token"), codes.PermissionDenied, server.URL, "policy")
	server.Run("operator", "seal")
	wantRefusedUnchanged(t, blank, codes.Unavailable, server.URL, "sealed")
	server.Unseal()
	h.Must(t, server.Process.Signal(syscall.SIGSTOP))
	wantRefusedUnchanged(t, blank, codes.Unavailable, server.URL, "cannot be reached")

	// Vault is still down. Only the next staging needs it.
	pod.Want(1, pod.Fill(1))
	h.Must(t, errors.Join(v.Unpublish(nodeA), v.Publish(nodeB)))
	if pod.Write(0, h.Random(len(data))) == nil {
		t.Error("the fenced pod could write")
	}
	h.Must(t, server.Process.Signal(syscall.SIGCONT))
	v.Attach(nodeB).Want(0, data)
	wantNowhere(t, nodes, "a-wrong-token")
}
