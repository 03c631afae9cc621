package harness

import (
	"maps"
	"os"
)

// Passphrase is the one that an encrypted volume gets, unless its NodeSecrets are changed. No log may have it.
const Passphrase = "correct horse battery staple"

// AllEncrypted reports whether $PALISADE_TEST_ENCRYPTED asks for every block class to be encrypted.
func AllEncrypted() bool { return os.Getenv("PALISADE_TEST_ENCRYPTED") != "" }

// Encrypted returns the claim for an encrypted class.
func (c Claim) Encrypted() Claim {
	parameters := map[string]string{"encrypted": "true"}
	maps.Copy(parameters, c.Parameters)
	c.Parameters = parameters
	return c
}

// WithNodeSecrets returns the volume as its nodes get it with other entries, given as name and value in turn.
func (v *Volume) WithNodeSecrets(entries ...string) *Volume {
	variant := *v
	variant.NodeSecrets = map[string]string{}
	for i := 0; i < len(entries); i += 2 {
		variant.NodeSecrets[entries[i]] = entries[i+1]
	}
	return &variant
}

func (v *Volume) stageSecrets() map[string]string {
	secrets := map[string]string{}
	maps.Copy(secrets, v.Secrets)
	maps.Copy(secrets, v.NodeSecrets)
	return secrets
}
