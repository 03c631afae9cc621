//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

var cephRelease = flag.String("ceph", "20", `the release of the Ceph that the nodes run: 18, 20, or "host" for this machine's`)

// The OSDs keep their data in memory: the one that is killed is not needed again.
const cephConfig = `[global]
fsid = 5b7d3f0e-6c1a-4e57-9a0b-2f4c8d1e7a36
mon_host = %s
keyring = %s
log_file = /var/log/$name.log
admin_socket = ""
mon_data = /var/lib/ceph-mon
osd_data = /var/lib/ceph-osd
osd_objectstore = memstore
osd_pool_default_pg_autoscale_mode = off
mon_data_avail_crit = 1
`

// ownCephPart returns a function that gives the command line of a part of own-ceph.sh.
func (s *suite) ownCephPart(t *testing.T) func(arguments ...string) []string {
	script, err := filepath.Abs("testdata/own-ceph.sh")
	must(t, err)
	root := filepath.Join(s.cache, "ceph"+*cephRelease)
	if *cephRelease == "host" {
		root = "/"
	}
	return func(arguments ...string) []string {
		return slices.Concat([]string{"unshare", "--mount", "bash", script, root, s.Dir}, arguments)
	}
}

// startCeph runs a monitor and an OSD on each node, with Ceph's default timers and key type, and three replicas.
// It returns the monitors and the file with the driver's key.
func (s *suite) startCeph(t *testing.T) (monitors []string, keyFile string) {
	t.Helper()
	part := s.ownCephPart(t)
	config := filepath.Join(s.Dir, "ceph.conf")
	var addresses []string
	for _, node := range s.nodes {
		addresses, monitors = append(addresses, node.Address), append(monitors, node.Address+":6789")
	}
	must(t, os.WriteFile(config, fmt.Appendf(nil, cephConfig, strings.Join(addresses, ","), filepath.Join(s.Dir, "keyring")), 0o600))
	_, err := s.nodes[0].Run(append(part("plan"), addresses...)...)
	must(t, err)

	var daemons errgroup.Group
	for i, node := range s.nodes {
		daemons.Go(func() error {
			if err := node.Install("ceph-mon", part("mon", strconv.Itoa(i))...); err != nil {
				return err
			}
			return node.Install("ceph-osd", part("osd", strconv.Itoa(i), node.Address)...)
		})
	}
	must(t, daemons.Wait())
	_, err = s.nodes[0].Run(append([]string{"timeout", "180"}, part("pool")...)...)
	must(t, err)
	keyFile = filepath.Join(s.Dir, "userKey")
	key, err := os.ReadFile(keyFile)
	must(t, err)
	// In base64, a key of the type aes256k starts with "Ag".
	if isAES256K := strings.HasPrefix(string(key), "Ag"); *cephRelease == "20" && !isAES256K {
		t.Fatal("Ceph 20 did not make a key of its default type, aes256k")
	}
	return monitors, keyFile
}

// startOwnCeph is startCeph with the driver's Secret. It returns the chart's values for that Ceph.
func (s *suite) startOwnCeph(t *testing.T) (values string) {
	monitors, keyFile := s.startCeph(t)
	s.kubectl(t, "create", "secret", "generic", "palisade-ceph", "-n", system, "--from-literal=userID=palisade", "--from-file="+keyFile)
	return "--set=ceph.clusterID=own,ceph.monitors={" + strings.Join(monitors, ",") + "}"
}

// addFilesystem runs a manager and an MDS on node-1, and returns the chart's values for their filesystem.
// Its keys are apart from the driver's own, as Rook has them.
func (s *suite) addFilesystem(t *testing.T) (values string) {
	t.Helper()
	part := s.ownCephPart(t)
	for _, daemon := range []string{"mgr", "mds"} {
		must(t, s.nodes[0].Install("ceph-"+daemon, part(daemon)...))
	}
	_, err := s.nodes[0].Run(append([]string{"timeout", "180"}, part("filesystem")...)...)
	must(t, err)
	values = "--set=ceph.filesystem=myfs"
	for plugin, user := range map[string]string{"controller": "csi-cephfs-provisioner", "node": "csi-cephfs-node"} {
		s.kubectl(t, "create", "secret", "generic", user, "-n", system,
			"--from-literal=userID="+user, "--from-file=userKey="+filepath.Join(s.Dir, user))
		values += ",ceph.cephfsSecrets." + plugin + "=" + user
	}
	return values
}

// TestOwnCeph is the last step of TestKubernetes by itself, for other releases of Ceph, and with CephFS too.
func TestOwnCeph(t *testing.T) {
	s := newSuite(t)
	s.kubectl(t, "create", "namespace", system)
	withCephFS := *cephRelease != "18" // Debian 13's manager loads no Python module
	s.runSteps(t, step{"CephNodeKilled", func(t *testing.T) { s.failOverOnOwnCeph(t, withCephFS) }})
}

func (s *suite) cephNodeKilled(t *testing.T) {
	s.clearOut(t)
	s.failOverOnOwnCeph(t, false)
}

// failOverOnOwnCeph installs the chart for a Ceph that the nodes themselves run, and kills one of them.
func (s *suite) failOverOnOwnCeph(t *testing.T, withCephFS bool) {
	cluster := s.startOwnCeph(t)
	values := "--set=ceph.cephfsSecrets.controller=absent,ceph.cephfsSecrets.node=absent"
	if withCephFS {
		values = s.addFilesystem(t)
	}
	s.helm(t, values, cluster)
	s.awaitHealthy(t)
	_, err := s.runHelmTest(t, "palisade")
	must(t, err)
	_, victim := s.controllerNodes(t)
	s.prefer(t, victim)
	s.writers = []writer{
		s.startWriter(t, claim{Name: "own-files", Class: "palisade"}, false),
		s.startWriter(t, claim{Name: "own-shared-block", Class: "palisade", Block: true, Access: "ReadWriteMany"}, false),
	}
	s.awaitWriters(t)
	s.gatherOn(t, victim)
	var sharing sharers
	if withCephFS {
		sharing = s.startSharers(t, "own-shared", victim)
	}

	start := time.Now()
	must(t, victim.Kill())
	s.report(t, "failover after a node with one of three monitors and OSDs is killed", s.awaitFailover(t, victim, start).Sub(start))
	if withCephFS {
		sharing.awaitFailover(t, start)
		sharing.remove(t)
	}

	// The dead node cannot come back to lose its taint, so uninstalling has to remove it.
	s.scaleWriters(t, 0)
	must(t, s.uninstall())
	node, err := s.api.Nodes.Get(t.Context(), victim.Name)
	must(t, err)
	if tainted(node) {
		t.Errorf("%s is still tainted after the uninstall", victim.Name)
	}
}
