package selftest

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
)

const (
	fileName = "self-test"
	fileSize = 4 << 20
)

// contents differ with the seed, so that a file of an earlier run cannot pass.
func contents(seed string) []byte {
	data := make([]byte, fileSize)
	_, _ = rand.NewChaCha8(sha256.Sum256([]byte(seed))).Read(data) // it never fails
	return data
}

// Write puts the seed's file into a folder, and syncs it.
func Write(dir, seed string) error {
	file, err := os.Create(filepath.Join(dir, fileName))
	if err != nil {
		return err
	}
	_, err = file.Write(contents(seed))
	return errors.Join(err, file.Sync(), file.Close())
}

// Read checks that the folder has what Write put there.
func Read(dir, seed string) error {
	data, err := os.ReadFile(filepath.Join(dir, fileName))
	if err != nil {
		return fmt.Errorf("what was written cannot be read: %w", err)
	}
	if !bytes.Equal(data, contents(seed)) {
		return fmt.Errorf("the %d bytes that were read differ from the %d that were written", len(data), fileSize)
	}
	return nil
}
