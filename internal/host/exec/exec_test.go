package exec

import (
	"errors"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestAFailureHasTheOutputAndTheCode(t *testing.T) {
	err := Run("sh", "-c", "echo one; echo two >&2; exit 4")
	if ExitCode(err) != 4 || !strings.HasSuffix(err.Error(), ": one two") {
		t.Errorf("got %v, with the code %d", err, ExitCode(err))
	}
	if code := ExitCode(Run("sh", "-c", "")); code != 0 {
		t.Errorf("a success has the code %d", code)
	}
}

func TestAMissingProgramNamesItsPackage(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	err := Run("mkfs.xfs")
	if !errors.Is(err, volume.ErrRefused) || !strings.Contains(err.Error(), "xfsprogs") || ExitCode(err) != -1 {
		t.Errorf("got %v, with the code %d", err, ExitCode(err))
	}
}
