package rbd

import (
	"fmt"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// encryptionOfCopy refuses a class that encrypts otherwise than the source is. A clone has its source's bytes and key.
func encryptionOfCopy(source *state.Volume, wanted volume.Spec) (volume.Encryption, error) {
	rec, err := source.Load()
	if err != nil {
		return volume.Encryption{}, err
	}
	const advice = "a copy shares its source's blocks, so restore it with a class like the source's, " +
		"and copy the data in a pod"
	switch from := rec.Spec; {
	case from.Encrypted() && !wanted.Encrypted():
		err = volume.ErrInvalid.Errorf("the source, volume %s, is encrypted, and this class is not: %s", from, advice)
	case wanted.Encrypted() && !from.Encrypted():
		err = volume.ErrInvalid.Errorf("this class is encrypted, and the source, volume %s, is not: %s", from, advice)
	case wanted.Encrypted():
		err = checkSameKMS(source, from, wanted.Encryption.KMS)
	}
	wanted.Encryption.CephCSI = rec.Spec.Encryption.CephCSI
	return wanted.Encryption, err
}

func checkSameKMS(source *state.Volume, spec volume.Spec, wanted string) error {
	key, err := source.WrappedKey()
	if err != nil {
		return fmt.Errorf("the source, volume %s: %w", spec, err)
	}
	if !key.Exists() {
		key.KMS = spec.Encryption.KMS
	}
	if key.KMS == wanted {
		return nil
	}
	return volume.ErrInvalid.Errorf("the key of the source, volume %s, is wrapped by %s, and this class has %s: "+
		`restore it with a class that matches, and move its key with "palisade keys rotate --to-kms"`,
		spec, volume.DescribeKMS(key.KMS), volume.DescribeKMS(wanted))
}
