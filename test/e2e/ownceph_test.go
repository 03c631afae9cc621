//go:build e2e

package e2e

import (
	"context"
	"errors"
	"flag"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

var cephRelease = flag.String("ceph", "20", `the release of the Ceph that the nodes run: 18, 20, or "host" for this machine's`)

// The OSDs keep their data in memory: the one that is killed is not needed again.
const ownCephSettings = `
[global]
osd_pool_default_pg_num = 8
osd_pool_default_pg_autoscale_mode = off
mon_data_avail_crit = 1
[osd]
osd_objectstore = memstore
`

// inCephRoot returns the command line that runs a program of the chosen release of Ceph.
func (s *suite) inCephRoot(argv ...string) []string {
	if *cephRelease == "host" {
		return argv
	}
	programs := filepath.Join(s.cache, "ceph"+*cephRelease, "usr")
	return append([]string{"unshare", "--mount", "sh", "-c", `mount --bind "$0" /usr && exec "$@"`, programs}, argv...)
}

// cephOn returns a node as a host of the Ceph that has a monitor on each.
func (s *suite) cephOn(node *cluster.Host) cephdeploy.Host {
	host := cephdeploy.Host{
		Cluster: cephdeploy.Cluster{
			FSID: "5b7d3f0e-6c1a-4e57-9a0b-2f4c8d1e7a36", Replicas: len(s.nodes), Dir: "/var/lib/own-ceph",
			Conf: filepath.Join(s.Dir, node.Name+"-ceph.conf"), Keyring: filepath.Join(s.Dir, "keyring"),
		},
		Address: netip.MustParseAddr(node.Address),
		Run: func(_ context.Context, argv ...string) (string, error) {
			return node.Run(append([]string{"timeout", "180"}, s.inCephRoot(argv...)...)...)
		},
	}
	for _, each := range s.nodes {
		host.Monitors = append(host.Monitors, cephdeploy.Monitor{ID: each.Name, Address: netip.MustParseAddr(each.Address)})
	}
	return host
}

// startCeph runs a monitor and an OSD on each node, with Ceph's default timers and key type, and three replicas.
// It returns the monitors and the file with the driver's key.
func (s *suite) startCeph(t *testing.T) (monitors []string, keyFile string) {
	t.Helper()
	ctx, first := t.Context(), s.cephOn(s.nodes[0])
	keyType, err := cephdeploy.DefaultKeyType(ctx, first.Run)
	must(t, err)
	if *cephRelease == "20" && keyType != cephdeploy.AES256K {
		t.Fatal("the default type of Ceph 20's keys is not aes256k")
	}
	ring := cephdeploy.NewKeyring(keyType, len(s.nodes))
	ring.AddAdmin(keyType)
	ring.AddDaemon("mds", "a", keyType)
	must(t, os.WriteFile(first.Keyring, []byte(ring.String()), 0o600))

	var daemons errgroup.Group
	for id, node := range s.nodes {
		daemons.Go(func() error { return s.startCephNode(ctx, node, id) })
	}
	must(t, daemons.Wait())
	// As docs/install.md has it.
	must(t, errors.Join(first.CreatePool(ctx, "rbd"), first.InitRBDPool(ctx, "rbd")))
	return first.MonitorAddresses(), s.createCephUser(t, "palisade", "userKey",
		"mon", `profile rbd, allow command "osd blocklist"`, "osd", "profile rbd pool=rbd")
}

func (s *suite) startCephNode(ctx context.Context, node *cluster.Host, osdID int) error {
	host := s.cephOn(node)
	config, err := host.Config()
	err = errors.Join(err, os.Mkdir(node.Path(host.Dir), 0o700), os.WriteFile(host.Conf, []byte(config+ownCephSettings), 0o600))
	if err == nil {
		err = host.CreateMonitor(ctx, node.Name)
	}
	if err != nil {
		return err
	}
	osd, err := host.CreateOSD(ctx, osdID, 0)
	if err := errors.Join(err, node.Install("ceph-mon", s.inCephRoot(host.MonitorCommand(node.Name)...)...)); err != nil {
		return err
	}
	if err := host.RegisterOSD(ctx, osd); err != nil {
		return err
	}
	return node.Install("ceph-osd", s.inCephRoot(host.OSDCommand(osd)...)...)
}

// createCephUser returns the path of the file with its key.
func (s *suite) createCephUser(t *testing.T, user, file string, caps ...string) string {
	t.Helper()
	host, path := s.cephOn(s.nodes[0]), filepath.Join(s.Dir, file)
	must(t, host.Ceph(t.Context(), append([]string{"auth", "get-or-create", "client." + user}, caps...)...))
	must(t, host.Ceph(t.Context(), "auth", "get-key", "client."+user, "-o", path))
	return path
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
	host := s.cephOn(s.nodes[0])
	must(t, s.nodes[0].Install("ceph-mgr", s.inCephRoot(host.ManagerCommand(cephdeploy.ManagerID)...)...))
	must(t, s.nodes[0].Install("ceph-mds", s.inCephRoot(host.MDSCommand("a")...)...))
	must(t, host.CreateFilesystem(t.Context(), "myfs"))
	s.createCephUser(t, "csi-cephfs-provisioner", "csi-cephfs-provisioner", "mon", `allow r, allow command "osd blocklist"`,
		"mgr", "allow rw", "mds", "allow *", "osd", "allow rw tag cephfs metadata=*")
	s.createCephUser(t, "csi-cephfs-node", "csi-cephfs-node", "mon", "allow r",
		"mgr", "allow rw", "mds", "allow rw", "osd", "allow rw tag cephfs *=*")
	values = "--set=ceph.filesystem=myfs"
	for plugin, user := range map[string]string{"controller": "csi-cephfs-provisioner", "node": "csi-cephfs-node"} {
		s.kubectl(t, "create", "secret", "generic", user, "-n", system,
			"--from-literal=userID="+user, "--from-file=userKey="+filepath.Join(s.Dir, user))
		values += ",ceph.cephfsSecrets." + plugin + "=" + user
	}
	return values
}

// TestOwnCeph runs the shipped image on a Ceph that is not the chart's, of any release.
func TestOwnCeph(t *testing.T) {
	s := newSuite(t)
	s.kubectl(t, "create", "namespace", system)
	withCephFS := *cephRelease != "18" // Debian 13's manager loads no Python module
	s.runSteps(t, step{"CephNodeKilled", func(t *testing.T) { s.failOverOnOwnCeph(t, withCephFS) }})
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
