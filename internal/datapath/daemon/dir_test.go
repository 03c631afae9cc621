package daemon

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
)

// A node learns of a fence at about the time that the kubelet unstages the volume.
func TestCutOffDoesNotKeepAFolderFromBeingRemoved(t *testing.T) {
	dir := Dir(filepath.Join(t.TempDir(), "mapping"))
	var over atomic.Bool
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer over.Store(true)
	watcher.Go(func() {
		for !over.Load() {
			if err := dir.CutOff(); err != nil {
				t.Error(err)
				return
			}
		}
	})
	for range 500 {
		if err := os.Mkdir(string(dir), 0o700); err != nil {
			t.Fatal(err)
		}
		for !dir.Marked(FencedMark) && !t.Failed() {
			runtime.Gosched()
		}
		if _, err := dir.Remove(); err != nil {
			t.Fatal(err)
		}
		if _, err := os.Stat(string(dir)); !errors.Is(err, fs.ErrNotExist) {
			t.Fatalf("the folder is still there: %v", err)
		}
	}
}
