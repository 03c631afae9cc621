package filesystem

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// No mkfs.xfs of today has the feature in this usage, so a script stands in for a later one.
func TestAFeatureOfALaterMkfsIsTurnedOff(t *testing.T) {
	const script = `#!/bin/sh
echo 'Usage: mkfs.xfs
/* metadata */		[-m crc=0|1,uuid=xxx,
			    novelty=0|1]
/* inode size */	[-i attr=0|1|2,sparse=0|1,nrext64=0|1]
/* populate */		[-p dirname,atime=0|1]' >&2
exit 1
`
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "mkfs.xfs"), []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir)
	for options, want := range map[string][]string{
		"":                     {"-q", "-f", "-K", "-m", "novelty=0", "-i", "nrext64=0"},
		"-f -mcrc=1,novelty=1": {"-q", "-K", "-i", "nrext64=0", "-f", "-mcrc=1,novelty=1"},
		"-L novelty":           {"-q", "-f", "-K", "-m", "novelty=0", "-i", "nrext64=0", "-L", "novelty"},
	} {
		if got, err := mkfsArguments("xfs", options); err != nil || !slices.Equal(got, want) {
			t.Errorf("mkfsOptions %q: got %q, %v, want %q", options, got, err, want)
		}
	}
}
