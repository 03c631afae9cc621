//go:build e2e

package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// expectPlugin runs "kubectl palisade", and returns its standard output.
func (s *suite) expectPlugin(t *testing.T, input, arguments string, code int, phrases ...string) string {
	t.Helper()
	out, err := s.Kubectl(input, strings.Fields("palisade "+arguments)...)
	got := 0
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		got = exit.ExitCode()
	}
	for _, phrase := range phrases {
		if got != code || !strings.Contains(fmt.Sprint(out, err), phrase) {
			t.Fatalf("kubectl palisade %s: want %q and exit code %d, got %v: %s", arguments, phrase, code, err, out)
		}
	}
	return out
}

func (s *suite) plugin(t *testing.T) {
	// A test beside this one installs a second release.
	const ours = "--installation=" + system + " "
	node := s.run(t, pod{Name: "plugged", Claim: "plugged-data"}, claim{Name: "plugged-data"})
	s.expectPlugin(t, "", ours+"status --node "+node, 0, "default/plugged-data")
	s.expectPlugin(t, "", ours+"-n kube-system status", 0, "No volume fits")
	for _, name := range []string{"plugged", "pod/plugged", "plugged-data", "default/plugged -n kube-system"} {
		s.expectPlugin(t, "", ours+"who "+name, 0, "default/plugged-data", "holder "+node)
	}
	s.expectPlugin(t, "", ours+"who plugged -n kube-system", 3, "no volume is called")
	s.expectWatchEndsWithThePlugin(t)

	host, err := os.Hostname()
	must(t, err)
	s.expectPlugin(t, "n\n", ours+"release plugged", 4, "Go ahead?", "nothing was changed")
	s.expectPlugin(t, "y\n", ours+"release plugged --reason=plugin-test", 0, "take volume")
	s.expectPlugin(t, "", ours+"fences -o json", 0, "plugin-test", "@"+host)
	s.kubectl(t, "delete", "pod/plugged")
}

// A watch that outlived its kubectl would poll Ceph from the controller's pod for good.
func (s *suite) expectWatchEndsWithThePlugin(t *testing.T) {
	t.Helper()
	watches := func() (count int) {
		pods := s.kubectl(t, "get", "pods", "-n", system, "-o", "name",
			"--selector=app.kubernetes.io/instance=palisade,app.kubernetes.io/component=controller")
		for _, name := range strings.Fields(pods) {
			processes := s.kubectl(t, "exec", "-n", system, name, "--", "sh", "-c", "cat /proc/[0-9]*/cmdline || true")
			count += strings.Count(processes, "palisade\x00status\x00--watch")
		}
		return count
	}
	watch := s.Command(t.Context(), "kubectl", "palisade", "status", "--watch", "--installation="+system)
	out, err := watch.StdoutPipe()
	must(t, err)
	must(t, watch.Start())
	if header, err := bufio.NewReader(out).ReadString('\n'); !strings.HasPrefix(header, "VOLUME") || watches() != 1 {
		t.Fatalf("the watch began with %q and %v, in %d processes", header, err, watches())
	}
	must(t, watch.Process.Kill())
	eventually(t, func() error {
		if watches() > 0 {
			return errors.New("the watch goes on")
		}
		return nil
	})
	_ = watch.Wait() // it was killed
}
