//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/kube/schedule"
	"github.com/palisade-csi/palisade/test/e2e/cluster"
	"github.com/palisade-csi/palisade/test/prometheus"
)

// TestFirstHour is the reader of docs/first-hour.md. It runs each block of commands, and does what the text between
// them asks for. On the way it restarts the controllers under the guide's schedule, and sees Kubernetes' two alerts fire.
func TestFirstHour(t *testing.T) {
	images := []string{"csi-provisioner", "csi-attacher", "csi-resizer", "csi-snapshotter", "snapshot-controller", "postgres"}
	s := newSuiteWith(t, images, images, images)
	s.installSnapshotController(t)
	must(t, s.RouteToPods())
	r := s.newReader(t)
	defer func() {
		if t.Failed() {
			s.describeFailure(t)
		}
	}()

	r.run("make push", "ok: read the same data on node")
	r.run("doctor", "keeps one copy")
	r.run("CREATE TABLE", "INSERT 0 1")
	r.run("palisade who", "default/data-db-0", "POOL")
	node := s.host(s.pod(t, "db-0").Spec.NodeName)
	r.run("Turn off", "Turn off "+node.Name)
	t.Run("failover", func(t *testing.T) {
		alerts := s.watchControllers(t)
		must(t, node.Kill())
		r.in(t).run("SELECT", "a fence post")
		eventually(t, func() error { return alerts.Fires("PalisadeFailedOver") })
	})
	r.run("palisade fences", "FailedOver", `on node "`+node.Name+`"`, " "+node.Name+" ")
	must(t, node.Boot())
	r.run("taints", node.Name)
	s.awaitHealthy(t)
	r.run("snapshot-schedule", "true")
	t.Run("schedule", s.scheduleOutlastsControllers)
	r.run("kubectl delete", "deleted")
	if len(*r.blocks) > 0 {
		t.Errorf("the guide has commands that this test does not run: %q", *r.blocks)
	}
}

// scheduleOutlastsControllers expects the guide's schedule to have its two snapshots, turn after turn.
func (s *suite) scheduleOutlastsControllers(t *testing.T) {
	const claim = "data-db-0"
	before := s.awaitKept(t, claim, 2, "")
	s.kubectl(t, "delete", "pods", "-n", system, "--selector="+componentLabel+"=controller")
	s.awaitHealthy(t)
	eventually(t, func() error {
		names, ready := s.scheduled(t, claim)
		if len(names) < 2 || len(names) > 3 {
			t.Fatalf("the snapshots are %q: want two, and a third only until the oldest is pruned", names)
		}
		if !ready || len(names) > 2 || names[0] <= before[1] {
			return fmt.Errorf("the snapshots are %q, and were %q", names, before)
		}
		return nil
	})
	eventually(t, func() error {
		image := s.kubectl(t, "get", "pvc/"+claim, "-o", "jsonpath={.spec.volumeName}")
		if inCeph := s.inLabCeph(t, "rbd", "snap", "ls", image); strings.Count(inCeph, "\n") != 2 {
			return fmt.Errorf("Ceph has these snapshots:\n%s", inCeph)
		}
		return nil
	})

	alerts := s.watchControllers(t)
	s.kubectl(t, "annotate", "pvc/"+claim, schedule.ClassAnnotation+"=missing")
	s.awaitEvent(t, "PersistentVolumeClaim/"+claim, "SnapshotScheduleFailed", "is not ready", "missing")
	eventually(t, func() error { return alerts.Fires("PalisadeSnapshotScheduleFailing") })
	if names, _ := s.scheduled(t, claim); len(names) < 3 {
		t.Errorf("a failing schedule has lost a good snapshot: it has %q", names)
	}
}

// watchControllers returns a Prometheus that has scraped both controllers, and has no alert of Kubernetes' yet.
func (s *suite) watchControllers(t *testing.T) *prometheus.Server {
	t.Helper()
	targets := strings.Fields(s.kubectl(t, "get", "pods", "-n", system, "--selector="+componentLabel+"=controller",
		"-o", `jsonpath={range .items[*]}{.status.podIP}:9818 {end}`))
	server := prometheus.Start(t, func(ctx context.Context, argv ...string) *exec.Cmd {
		return exec.CommandContext(ctx, argv[0], argv[1:]...)
	}, chart, targets...)
	eventually(t, func() error {
		return server.Has(`sum(palisade_ready) == 2 unless count(ALERTS{alertname=~".*(FailedOver|Schedule).*"})`)
	})
	return server
}

// reader has a shell whose variables last from one block to the next.
type reader struct {
	t      *testing.T
	blocks *[]string
	dir    string
	env    []string
}

func (r reader) in(t *testing.T) reader {
	r.t = t
	return r
}

// newReader gives the reader what the guide lists as needed. Two things differ from a real reader's: the images are
// built on stand-ins for their bases, and "helm install" gets the values that the simulated machines need.
func (s *suite) newReader(t *testing.T) reader {
	guide, err := os.ReadFile("../../docs/first-hour.md")
	must(t, err)
	r := reader{t: t, dir: t.TempDir(), blocks: new([]string)}
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(guide, -1) {
		*r.blocks = append(*r.blocks, string(block[1]))
	}
	programs := filepath.Join(s.cache, "kubernetes", "bin")
	write := func(name, text string) error { return os.WriteFile(filepath.Join(r.dir, name), []byte(text), 0o700) }
	must(t, errors.Join(
		os.Symlink(filepath.Join(programs, "kubectl"), filepath.Join(r.dir, "kubectl")),
		write("helm", `#!/bin/sh
[ "$1" != install ] || set -- "$@" --set 'node.extraArgs={--boot-id-file=/var/lib/kubelet/boot_id},node.modulesDir=,node.mounter=fuse'
exec '`+programs+`/helm' "$@"`),
		write("variables", ""),
		write("registries.conf", fmt.Sprintf("[[registry]]\nlocation = %q\ninsecure = true\n", cluster.Registry)),
		write("registry.yaml", fmt.Sprintf("{version: 0.1, http: {addr: %q}, storage: {filesystem: {rootdirectory: %q}}}",
			cluster.Registry, filepath.Join(r.dir, "registry")))))

	registry := exec.CommandContext(t.Context(), "docker-registry", "serve", filepath.Join(r.dir, "registry.yaml"))
	must(t, registry.Start())
	t.Cleanup(func() { _ = registry.Wait() }) // the end of the test's context kills it

	settings, err := exec.Command("./prepare.sh", "build_settings").Output()
	must(t, err)
	r.env = append(os.Environ(), strings.Split(strings.TrimSpace(string(settings)), "\n")...)
	r.env = append(r.env, "PATH="+r.dir+":"+os.Getenv("PATH"), "KUBECONFIG="+s.Kubeconfig(), "REGISTRY="+cluster.Registry,
		"CONTAINERS_REGISTRIES_CONF="+filepath.Join(r.dir, "registries.conf"), "GOPATH="+filepath.Join(r.dir, "go"),
		"KUBECACHEDIR="+filepath.Join(r.dir, "kube"), "MAKEFLAGS=", "VARIABLES="+filepath.Join(r.dir, "variables"))
	return r
}

// run runs the next block, which must have the cue, and expects the phrases in its output.
func (r reader) run(cue string, phrases ...string) {
	t := r.t
	t.Helper()
	if len(*r.blocks) == 0 || !strings.Contains((*r.blocks)[0], cue) {
		t.Fatalf("the guide's next block does not have %q: %q", cue, *r.blocks)
	}
	block := (*r.blocks)[0]
	*r.blocks = (*r.blocks)[1:]
	ctx, cancel := context.WithTimeout(t.Context(), 4*patience)
	defer cancel()
	shell := exec.CommandContext(ctx, "bash", "-ec", `set -a; . "$VARIABLES"; `+block+`export -p >"$VARIABLES"`)
	shell.Dir, shell.Env, shell.WaitDelay = "../..", r.env, longWait
	out, err := shell.CombinedOutput()
	t.Logf("%s%s", block, out[max(0, len(out)-4000):])
	must(t, err)
	for _, phrase := range phrases {
		if !strings.Contains(string(out), phrase) {
			t.Fatalf("that did not print %q", phrase)
		}
	}
}
