// Package install_test installs the programs as a user would, away from this checkout, and runs the demo with them.
package install_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/release"
)

// sh runs a script in a folder. $SOURCE is this checkout.
func sh(t *testing.T, dir, script string) string {
	t.Helper()
	source, err := filepath.Abs("../..")
	if err != nil {
		t.Fatal(err)
	}
	command := exec.CommandContext(t.Context(), "sh", "-ec", script)
	command.Dir = dir
	// Under sudo, the checkout is another user's.
	command.Env = append(os.Environ(), "SOURCE="+source, "MAKEFLAGS=",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=safe.directory", "GIT_CONFIG_VALUE_0=*")
	out, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func wantWorkingPrograms(t *testing.T, bin string) {
	t.Helper()
	out := sh(t, t.TempDir(), `PATH='`+bin+`':$PATH; palisade version; kubectl-palisade version; palisade-lab demo`)
	versions := "palisade version " + release.Version + "\nkubectl-palisade version " + release.Version + "\n"
	if !strings.HasPrefix(out, versions) || !strings.Contains(out, `still reads "order 2, from node-2"`) {
		t.Errorf("the programs printed:\n%s", out)
	}
}

func TestFromTheArchive(t *testing.T) {
	dir, name := t.TempDir(), "palisade-"+release.Version+"-linux-"+runtime.GOARCH
	sh(t, dir, `make -C "$SOURCE" dist IMAGE=registry.example/palisade
		mv "$SOURCE"/dist/`+name+`.tar.gz* .
		sha256sum --check *.sha256
		tar -xzf *.tar.gz`)
	wantWorkingPrograms(t, filepath.Join(dir, name, "bin"))
	sh(t, filepath.Join(dir, name), `test -f docs/first-hour.md
		grep 'image: registry.example/palisade:`+release.Version+`' deploy/manifests/palisade.yaml
		grep 'repository: registry.example/palisade-lab-ceph' deploy/chart/values.yaml`)
}

// This installs the last commit, and so not the changes that are not committed.
func TestFromAGitURL(t *testing.T) {
	dir := t.TempDir()
	sh(t, dir, `git clone "file://$SOURCE" clone
		make -C clone install PREFIX="$PWD/prefix"
		rm -rf clone`)
	wantWorkingPrograms(t, filepath.Join(dir, "prefix", "bin"))
}
