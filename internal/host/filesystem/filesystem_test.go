package filesystem

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestOnlyDamageThatIsLeftIsARefusal(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	if err := os.WriteFile(filepath.Join(dir, "e2fsck"), []byte("#!/bin/sh\nexit $CODE\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	for code, want := range map[string]error{"0": nil, "1": nil, "4": volume.ErrRefused, "8": volume.ErrRefused} {
		t.Setenv("CODE", code)
		if err := errors.Join(Check("none", volume.Ext4), Check("none", volume.XFS)); !errors.Is(err, want) {
			t.Errorf("exit code %s: got %v", code, err)
		}
	}
}
