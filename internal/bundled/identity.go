package bundled

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

// tendIdentity returns nil once this node and the Secret have the same cluster's FSID and keyring.
// The nodes' folders are the origin: the Secret goes with an uninstall, and is made from them again.
func (a *Agent) tendIdentity(ctx context.Context, v view, stores []osdStore) error {
	shared, err := a.readSecret(ctx, identitySecret)
	switch {
	case err != nil:
		return err
	case shared != nil && a.ceph.FSID == "":
		return a.step("take-identity", a.storeIdentity(shared[fsidFile], shared[keyringFile]))
	case shared != nil && a.ceph.FSID != shared[fsidFile]:
		return fmt.Errorf("lab.directory holds the Ceph %s, and this installation's is %s: "+
			"it was left as it is. Choose another node, or empty that folder", a.ceph.FSID, shared[fsidFile])
	case shared != nil:
		return nil
	}
	if err := a.awaitReports(ctx, v); err != nil {
		return err
	}
	if err := v.noOtherCeph(a.ceph.FSID, a.objectName(stateMap)); err != nil {
		return err
	}
	if a.ceph.FSID != "" {
		return a.shareIdentity(ctx, v)
	}
	if first := v.Spec.staying()[0]; first != a.Node {
		return fmt.Errorf("waiting for node %s to make the Ceph", first)
	}
	if len(stores) > 0 {
		return errors.New("lab.directory has OSDs, but no file fsid: it was left as it is")
	}
	if err := a.noEarlierNode(ctx, v.Spec); err != nil {
		return err
	}
	return a.found(ctx, v.Spec)
}

// noEarlierNode is noOtherCeph for the node of release 0.1.0, which made no report.
func (a *Agent) noEarlierNode(ctx context.Context, spec Spec) error {
	earlier, err := a.Kube.ConfigMaps.In(a.Namespace).Get(ctx, a.objectName(singleNodeMap))
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return err
	}
	if _, listed := spec.node(earlier.Data["node"]); !listed {
		return errUnlisted(earlier.Data["node"], earlier.Name)
	}
	return nil
}

func errUnlisted(node, configMap string) error {
	return fmt.Errorf("node %s has the Ceph's data, and is not in lab.nodes: add it. "+
		"If that data is gone for good, delete the ConfigMap %s", node, configMap)
}

// awaitReports keeps a second Ceph from being made while the node that has the first is away.
func (a *Agent) awaitReports(ctx context.Context, v view) (err error) {
	for _, node := range v.Spec.Nodes {
		if _, reported := v.Reports[node.Name]; !reported {
			err = errors.Join(err, errors.New(a.whyAbsent(ctx, node)))
		}
	}
	return err
}

func (a *Agent) whyAbsent(ctx context.Context, node NodeSpec) string {
	if _, err := a.Kube.Nodes.Get(ctx, node.Name); apierrors.IsNotFound(err) {
		return fmt.Sprintf("lab.nodes names %s, which is not a node of this Kubernetes", node.Name)
	}
	return fmt.Sprintf("waiting for node %s, whose pod %s has not started", node.Name, node.Pod)
}

// noOtherCeph fails if a node has said that it holds a Ceph other than this one, which may be none.
func (v view) noOtherCeph(fsid, stateMap string) error {
	for _, node := range slices.Sorted(maps.Keys(v.Reports)) {
		_, listed := v.Spec.node(node)
		switch other := v.Reports[node].FSID; {
		case other == "" || other == fsid || !listed && fsid != "":
		case !listed:
			return errUnlisted(node, stateMap)
		case fsid == "":
			return fmt.Errorf("waiting for node %s to share the Ceph that it holds", node)
		default:
			return fmt.Errorf("this node holds the Ceph %s, and node %s holds %s: "+
				"take one of them out of lab.nodes, or empty its lab.directory", fsid, node, other)
		}
	}
	return nil
}

func (a *Agent) shareIdentity(ctx context.Context, v view) error {
	keyring, err := a.folder.read(keyringFile)
	if err == nil {
		err = a.createSecret(ctx, v, identitySecret, map[string]string{fsidFile: a.ceph.FSID, keyringFile: keyring})
	}
	return a.step("share-identity", err)
}

func (a *Agent) storeIdentity(fsid, keyring string) error {
	if err := a.folder.write(keyringFile, keyring); err != nil {
		return err
	}
	return a.folder.write(fsidFile, fsid)
}

// found makes a new cluster of one monitor. It counts only once the FSID is stored, and is made anew until then.
func (a *Agent) found(ctx context.Context, spec Spec) error {
	host := a.ceph
	host.FSID, host.Monitors = cephdeploy.NewUUID(), []cephdeploy.Monitor{a.ownMonitor()}
	host.AllowAES = spec.driverKeyType() == cephdeploy.AES
	var ring cephdeploy.Keyring
	ring.AddDaemon("mon", "", cephdeploy.AES256K)
	ring.AddAdmin(cephdeploy.AES256K)
	err := errors.Join(a.removeMonitor(), a.folder.write(keyringFile, ring.String()), a.writeConfig(host))
	if err := a.step("create-keyring", err); err != nil {
		return err
	}
	if err := a.step("create-monitor", host.CreateMonitor(ctx, a.Node)); err != nil {
		return err
	}
	if err := a.commitMonitor(); err != nil {
		return err
	}
	return a.step("found-cluster", a.folder.write(fsidFile, host.FSID))
}
