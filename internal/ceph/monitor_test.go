package ceph

import (
	"errors"
	"testing"
)

func TestOnlyTheRefusalOfAnInsecureKeyIsErrInsecureKey(t *testing.T) {
	for status, want := range map[monitorStatus]bool{
		`creating key with insecure key type ("aes") not allowed`:                                    true,
		"refusing to create key with type (aes) that cannot be used for auth (auth_allowed_ciphers)": false,
		"osd capability parse failed":                                                                false,
	} {
		if errors.Is(status, ErrInsecureKey) != want || errors.Is(status, ErrCannotConnect) {
			t.Errorf("%q: want ErrInsecureKey = %t, and no other sentinel", status, want)
		}
	}
}
