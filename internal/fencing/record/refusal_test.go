package record_test

import (
	"os/exec"
	"testing"

	"github.com/palisade-csi/palisade/internal/fencing/record"
)

// A static PV's volume is named after its folder, which may hold any printable text.
func TestAShellReadsAVolumeOfAReleaseCommandAsOneArgument(t *testing.T) {
	for _, name := range []string{"pvc-1", "a/b.c", ".", "my files", "it's;x*"} {
		script := `palisade() { printf '%s|' "$@"; }; ` + record.ReleaseCommand(name, "n", 2)
		got, err := exec.CommandContext(t.Context(), "sh", "-c", script).Output()
		if want := "release|" + name + "|--node|n|"; string(got) != want || err != nil {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
}
