package discover

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/palisade-csi/palisade/internal/datapath/fuse"
)

// The lab cannot hold a process in the middle of its exit, nor run every kernel, so these are files as /proc has them.
func TestRemains(t *testing.T) {
	const device, client = "bus/devices/10/client_addr", "10.0.0.2:0/7\n"
	for name, c := range map[string]struct {
		files        map[string]string
		found, doubt bool
	}{
		"a mapper": {found: true, files: map[string]string{
			"proc/7/comm": "palisade-mapper\n", "proc/7/cmdline": "palisade\x00mapper\x00/lost/fuse/palisade-1\x00",
		}},
		"a mapper that nobody has reaped": {files: map[string]string{
			"proc/7/comm": "palisade-mapper\n", "proc/7/cmdline": "",
			"proc/7/status": "\nState:\tZ (zombie)\nThreads:\t1\n",
		}},
		"a killed mapper with a hung thread": {doubt: true, files: map[string]string{
			"proc/7/comm": "palisade-mapper\n", "proc/7/cmdline": "",
			"proc/7/status": "\nState:\tZ (zombie)\nThreads:\t2\n",
		}},
		"a krbd device": {files: map[string]string{
			device: client, "proc/7/comm": "rbd10-tasks\n", "proc/8/comm": "kworker/R-rbd\n",
		}},
		"a krbd device with no address": {doubt: true, files: map[string]string{device: ""}},
		"a kernel client with no device": {doubt: true, files: map[string]string{
			"proc/7/comm": "kworker/R-rbd0-tasks\n",
		}},
		"two threads cut to one name": {doubt: true, files: map[string]string{
			device: client, "proc/7/comm": "kworker/R-rbd10\n", "proc/8/comm": "kworker/R-rbd10\n",
		}},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			for path, text := range c.files {
				path = filepath.Join(root, path)
				if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
					t.Fatal(err)
				}
				if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			remains, err := findRemains(root+"/proc", root+"/bus", fuse.Mapper{Dir: root + "/fuse"})
			if (err != nil) != c.doubt || slices.Contains(remains.Names, "palisade-1") != c.found {
				t.Fatalf("got %+v and the error %v, want found = %t and doubt = %t", remains, err, c.found, c.doubt)
			}
		})
	}
}
