package bundled

import (
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

var (
	// settings come on top of cephdeploy's.
	//
	//go:embed ceph.conf
	settings string
	// defaults go into the monitors' database, where clients find them and an administrator can change them.
	//
	//go:embed defaults.conf
	defaults string
)

// configure writes the ceph.conf of the daemons, of the agent, and of whoever runs ceph in the pod.
func (a *Agent) configure(v view, hasMonitor bool) error {
	a.ceph.Monitors = nil
	if hasMonitor {
		a.ceph.Monitors = append(a.ceph.Monitors, a.ownMonitor())
	}
	for _, node := range slices.Sorted(maps.Keys(v.Reports)) {
		if report := v.Reports[node]; report.Monitor && report.FSID == a.ceph.FSID && node != a.Node {
			a.ceph.Monitors = append(a.ceph.Monitors, cephdeploy.Monitor{ID: node, Address: report.Address})
		}
	}
	if len(a.ceph.Monitors) == 0 {
		return errors.New("no node has a monitor. If Ceph's data is gone for good, " +
			"uninstall, empty lab.directory on every node, and install again")
	}
	return a.writeConfig(a.ceph)
}

func (a *Agent) writeConfig(host cephdeploy.Host) error {
	text, err := host.Config()
	if err != nil {
		return err
	}
	text += settings + fmt.Sprintf(`
[mon]
mon_data = %s
public_addr = %s
[mgr]
keyring = %[3]s/mgr.keyring
mgr_module_path = %[3]s/modules
[mds]
keyring = %[3]s/mds.keyring
[osd]
keyring = $osd_data/%s
crush_location = root=default host=%s
`, a.folder.path(monitorDir), host.Address, a.scratch, keyringFile, a.Node)
	if text == a.configured {
		return nil
	}
	dir, name := filepath.Split(host.Conf)
	if err := errors.Join(os.MkdirAll(dir, 0o755), folder(dir).write(name, text)); err != nil {
		return err
	}
	a.configured = text
	return nil
}
