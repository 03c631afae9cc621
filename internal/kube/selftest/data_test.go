package selftest

import (
	"strings"
	"testing"
)

func TestReadAcceptsOnlyWhatThisRunWrote(t *testing.T) {
	dir := t.TempDir()
	if err := Read(dir, "run"); err == nil || !strings.Contains(err.Error(), "cannot be read") {
		t.Errorf("an empty volume gave %v", err)
	}
	if err := Write(dir, "run"); err != nil {
		t.Fatal(err)
	}
	if err := Read(dir, "run"); err != nil {
		t.Error(err)
	}
	if err := Read(dir, "another run"); err == nil || !strings.Contains(err.Error(), "differ") {
		t.Errorf("another run's file gave %v", err)
	}
}
