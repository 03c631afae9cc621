package filesystem

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestRoomIsWhereResize2fsBeginsToMoveThings(t *testing.T) {
	t.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin") // only root has them by default
	firstBitmap := regexp.MustCompile(`Block bitmap at \d+`)
	for _, options := range []string{"-b 1024", "-b 4096", "-b 4096 -O ^64bit", "-b 4096 -O ^resize_inode"} {
		t.Run(options, func(t *testing.T) {
			must := func(err error) {
				t.Helper()
				if err != nil {
					t.Fatal(err)
				}
			}
			file, err := os.Create(filepath.Join(t.TempDir(), "ext4"))
			must(err)
			defer file.Close()
			// runAt returns where the first block bitmap is afterwards. It lies just behind the reserved blocks.
			runAt := func(size int64, command ...string) string {
				must(file.Truncate(size))
				arguments := slices.Concat(command[1:], []string{file.Name()})
				if out, err := exec.CommandContext(t.Context(), command[0], arguments...).CombinedOutput(); err != nil {
					t.Fatalf("%v: %v: %s", command, err, out)
				}
				layout, err := exec.CommandContext(t.Context(), "dumpe2fs", file.Name()).Output()
				must(err)
				return string(firstBitmap.Find(layout))
			}
			t.Setenv("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1")
			before := runAt(64*volume.MiB, strings.Fields("mkfs.ext4 -q -F -N 1000 "+options)...)
			start := make([]byte, superblockEnd)
			_, err = file.ReadAt(start, 0)
			must(err)
			room := parseSuperblock(start).Room
			at, past := runAt(room, "resize2fs"), runAt(room+256*volume.MiB, "resize2fs")
			if at != before || past == before {
				t.Errorf("%q became %q at %d bytes, and %q past that", before, at, room, past)
			}
		})
	}
}
