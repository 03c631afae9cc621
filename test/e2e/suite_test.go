//go:build e2e

// Package e2e installs the chart on a real Kubernetes and breaks things. Run it with "make test-e2e".
// The tests assert outcomes, and print times. With PALISADE_E2E_HOLD set, a failed run keeps its cluster until interrupted.
package e2e

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

const (
	driverName = "palisade.rbd.csi"
	system     = "palisade-system"
	chart      = "../../deploy/chart"
	patience   = 3 * time.Minute
	longWait   = 3 * time.Second
)

func TestMain(m *testing.M) {
	if flag.Parse(); regexp.MustCompile("KRBD|Guests").MatchString(flag.Lookup("test.run").Value.String()) {
		if _, err := cluster.PrepareGuest(context.Background()); err != nil {
			log.Fatal(err)
		}
	}
	if err := cluster.Isolate(); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// The steps share one cluster and run in order. Each leaves it healthy, so any can be left out but Install
// and, for FixedValues and Volumes, Upgrade.
func TestKubernetes(t *testing.T) {
	s := newSuite(t)
	s.runSteps(t, []step{
		{"Install", s.install},
		{"Upgrade", s.upgrade},
		{"SharedFiles", s.sharedFiles},
		{"FixedValues", s.fixedValues},
		{"HelmTest", s.helmTest},
		{"WrongKubeletDir", s.wrongKubeletDir},
		{"Volumes", s.volumes},
		{"CutOffAndKubeletStopped", s.cutOffAndKubeletStopped},
		{"NodeKilled", s.nodeKilled},
		{"LeaderKilled", s.leaderKilled},
		{"LinkLostAndMappingsDead", s.linkLostAndMappingsDead},
		{"FalseAlarms", s.falseAlarms},
		// Next, because watches take up to a minute to resume after the API server's outage, and a boot makes new ones.
		{"PowerLoss", s.powerLoss},
		{"Reinstall", s.reinstall},
		{"GrowCeph", s.growCeph},
		{"StorageNodeKilled", s.storageNodeKilled},
	}...)
}

type step struct {
	name string
	run  func(*testing.T)
}

// runSteps stops at the first step that fails, and describes the cluster.
func (s *suite) runSteps(t *testing.T, steps ...step) {
	for _, step := range steps {
		if !t.Run(step.name, step.run) {
			s.describeFailure(t)
			return
		}
	}
}

type suite struct {
	cluster.Cluster
	cache string
	api   *kube.Client
	// nodes are node-1 and node-2 in zone a, and node-3 in zone b.
	nodes []*cluster.Host
	// writers run through all the steps.
	writers []writer
	figures []string
	// cephPod is the pod in which commands for the lab Ceph run, if it is not labCephPod.
	cephPod string
	// stopGuests has one for each node that is a QEMU guest.
	stopGuests []func()
}

// cacheDir returns where prepare.sh keeps the programs and images.
func cacheDir(t *testing.T) string {
	userCache, err := os.UserCacheDir()
	must(t, err)
	return cmp.Or(os.Getenv("PALISADE_E2E_CACHE"), filepath.Join(userCache, "palisade", "e2e"))
}

// newSuite starts a cluster whose nodes have the images that the chart will place on them.
func newSuite(t *testing.T) *suite {
	ofController := []string{"palisade", "csi-provisioner", "csi-attacher", "csi-resizer", "csi-snapshotter"}
	return newSuiteWith(t, []string{"palisade", "palisade-lab-ceph", "snapshot-controller"}, ofController, ofController)
}

// newSuiteWith starts a cluster, and loads images into each of its three nodes.
func newSuiteWith(t *testing.T, images ...[]string) *suite {
	s := &suite{cache: cacheDir(t)}
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-interrupted
		log.Fatal("interrupted; taking the cluster down: ", s.Close())
	}()
	t.Cleanup(func() {
		if t.Failed() && os.Getenv("PALISADE_E2E_HOLD") != "" {
			log.Printf("holding: nsenter -n -t %d env KUBECONFIG=%s %s/kubernetes/bin/kubectl", os.Getpid(), s.Kubeconfig(), s.cache)
			time.Sleep(time.Hour)
		}
		fmt.Print("\n", strings.Join(s.figures, "\n"), "\n\n")
		for _, stop := range s.stopGuests {
			stop()
		}
		must(t, s.Close())
	})

	start := time.Now()
	must(t, s.Start(s.cache))
	config, err := clientcmd.BuildConfigFromFlags("", s.Kubeconfig())
	must(t, err)
	config.Timeout = 10 * time.Second
	s.api, err = kube.New(config)
	must(t, err)

	const zone, controller = "topology.kubernetes.io/zone=", ",e2e/controller=true"
	s.nodes = []*cluster.Host{s.NewNode(zone + "a"), s.NewNode(zone + "a" + controller), s.NewNode(zone + "b" + controller)}
	var joins errgroup.Group
	for i, node := range s.nodes {
		joins.Go(func() error { return node.Join(images[i]...) })
	}
	must(t, joins.Wait())
	t.Logf("the cluster started in %.0f s", time.Since(start).Seconds())
	return s
}

// joinGuest adds a node that is a QEMU guest, with those images.
func (s *suite) joinGuest(t *testing.T, images ...string) *cluster.Host {
	guest := s.NewNode("topology.kubernetes.io/zone=a")
	stop, err := guest.JoinAsGuest(t.Context(), s.nodes[0], images...)
	must(t, err)
	s.stopGuests = append(s.stopGuests, stop)
	return guest
}

func (s *suite) host(name string) *cluster.Host {
	return s.Hosts()[slices.IndexFunc(s.Hosts(), func(h *cluster.Host) bool { return h.Name == name })]
}

// report prints a time, now and again at the end.
func (s *suite) report(t *testing.T, what string, took time.Duration) {
	t.Helper()
	figure := fmt.Sprintf("%6.1f s  %s", took.Seconds(), what)
	t.Log(figure)
	s.figures = append(s.figures, figure)
}

func (s *suite) kubectl(t *testing.T, arguments ...string) string {
	t.Helper()
	out, err := s.Kubectl("", arguments...)
	must(t, err)
	return out
}

// helm installs or upgrades the release.
func (s *suite) helm(t *testing.T, arguments ...string) {
	t.Helper()
	_, err := s.Helm(append([]string{"upgrade", "--install", "palisade", chart, "--namespace", system, "--create-namespace",
		"--values", "testdata/values.yaml"}, arguments...)...)
	must(t, err)
}

func (s *suite) describeFailure(t *testing.T) {
	for _, arguments := range []string{
		"get nodes,volumeattachments", "get pods,pvc -A -o wide", "events -A --types=Warning",
		"logs -n " + system + " -l app.kubernetes.io/component=node --prefix --tail=30 --ignore-errors",
		"logs -n " + system + " -l app.kubernetes.io/component=controller --prefix --tail=30 --ignore-errors",
		"get -n " + system + " configmap/palisade-lab-state -o jsonpath={.data}",
	} {
		out, err := s.Kubectl("", append(strings.Fields(arguments), "--request-timeout=20s")...)
		t.Logf("kubectl %s: %v\n%s", arguments, err, out[max(0, len(out)-16000):])
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sideBySide runs subtests all at once, and ends the test if any fails.
func sideBySide(t *testing.T, tests map[string]func(*testing.T)) {
	t.Helper()
	var running sync.WaitGroup
	for name, test := range tests {
		running.Go(func() { t.Run(name, test) })
	}
	if running.Wait(); t.Failed() {
		t.FailNow()
	}
}

// eventually waits until check returns nil. It logs a long wait, which shows where the suite's time goes.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	var obstacle error
	for start := time.Now(); ; time.Sleep(300 * time.Millisecond) {
		err := check()
		waited := time.Since(start)
		switch {
		case err == nil && obstacle != nil && waited > longWait:
			t.Logf("waited %.0f s while %.100s", waited.Seconds(), obstacle)
			return
		case err == nil:
			return
		case waited > patience:
			t.Fatalf("after %s: %v", patience, err)
		}
		obstacle = err
	}
}
