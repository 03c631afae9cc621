package bundled

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/kube/bundledstate"
)

// The objects' names, after the release's. The chart's Role lists them too.
const (
	specMap          = "lab-spec"
	singleNodeMap    = "lab-node"
	stateMap         = "lab-state"
	clusterFileMap   = "lab-cluster"
	identitySecret   = "lab-identity"
	controllerSecret = "lab-key"
	nodeSecret       = "lab-node-key"
)

// APITimeout bounds each request to Kubernetes, so that the daemons are tended while it is away.
const APITimeout = 5 * time.Second

// view is what Kubernetes has to say.
type view struct {
	Spec Spec `json:"spec"`
	bundledstate.State
	// specUID makes what the agents create go with an uninstall.
	specUID types.UID
}

func (a *Agent) objectName(name string) string { return a.Release + "-" + name }

func (a *Agent) stateStore() bundledstate.Store {
	name := types.NamespacedName{Namespace: a.Namespace, Name: a.objectName(stateMap)}
	return bundledstate.Store{Client: a.Kube, Name: name}
}

func (a *Agent) readView(ctx context.Context) (v view, _ error) {
	spec, err := a.Kube.ConfigMaps.In(a.Namespace).Get(ctx, a.objectName(specMap))
	if err == nil {
		v.specUID, err = spec.UID, json.Unmarshal([]byte(spec.Data["spec.json"]), &v.Spec)
	}
	if err == nil && len(v.Spec.staying()) == 0 {
		err = errors.New("no node is to stay")
	}
	if err != nil {
		return v, fmt.Errorf("read the ConfigMap %s: %w", a.objectName(specMap), err)
	}
	if a.object == nil {
		node, err := a.Kube.Nodes.Get(ctx, a.Node)
		if err != nil {
			return v, err
		}
		a.object = node
	}
	v.State, err = a.stateStore().Read(ctx)
	return v, err
}

// remember keeps a view in the folder, from which the daemons can start while Kubernetes is away.
func (a *Agent) remember(v view) error {
	v.Summary = bundledstate.Summary{}
	text, err := json.Marshal(v)
	if known, _ := a.folder.read(knownFile); err != nil || known == string(text) {
		return err
	}
	return a.folder.write(knownFile, string(text))
}

func (a *Agent) recall() (v view, _ error) {
	text, err := a.folder.read(knownFile)
	if err != nil {
		return v, err
	}
	return v, json.Unmarshal([]byte(text), &v)
}

// readSecret returns nil if there is none.
func (a *Agent) readSecret(ctx context.Context, name string) (map[string]string, error) {
	entries, err := a.Kube.ReadSecret(ctx, types.NamespacedName{Namespace: a.Namespace, Name: a.objectName(name)})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return entries, err
}

func (a *Agent) createSecret(ctx context.Context, v view, name string, entries map[string]string) error {
	return a.Kube.Secrets.In(a.Namespace).Create(ctx, &corev1.Secret{ObjectMeta: a.owned(v, name), StringData: entries})
}

func (a *Agent) owned(v view, name string) metav1.ObjectMeta {
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "ConfigMap", Name: a.objectName(specMap), UID: v.specUID}
	return metav1.ObjectMeta{
		Namespace: a.Namespace, Name: a.objectName(name), OwnerReferences: []metav1.OwnerReference{owner},
	}
}

// shareMonitors writes the driver's cluster file, and returns it.
func (a *Agent) shareMonitors(ctx context.Context, v view, monitors []string) (string, error) {
	const key = "config.json"
	type entry struct {
		ClusterID string   `json:"clusterID"`
		Monitors  []string `json:"monitors"`
	}
	text, err := json.Marshal([]entry{{v.Spec.ClusterID, monitors}})
	if err != nil {
		return "", err
	}
	stored, err := a.Kube.ConfigMaps.In(a.Namespace).Get(ctx, a.objectName(clusterFileMap))
	if err == nil && stored.Data[key] == string(text) {
		return string(text), nil
	}
	return string(text), a.step("share-monitors", a.Kube.SetEntry(ctx, a.owned(v, clusterFileMap), key, string(text)))
}
