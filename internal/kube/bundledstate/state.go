// Package bundledstate is the ConfigMap in which the storage nodes of the bundled Ceph tell each other, the chart and
// the operator's commands what they hold. It outlasts an uninstall, and the nodes can write all of it again.
package bundledstate

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	reportPrefix = "node."
	summaryKey   = "summary"
)

// LocalPrefix starts the name of a node's local pool, and of that pool's CRUSH rule.
const LocalPrefix = "local-"

// DaemonID returns the id of a node's manager and MDS. An MDS's may not start with a digit, as a node's name may.
// The node's monitor and its CRUSH host have the node's own name.
func DaemonID(node string) string { return "on-" + node }

// Report is what a node says of itself.
type Report struct {
	Address netip.Addr `json:"address"`
	// Hostname is the node's label kubernetes.io/hostname, after which its local pool is named.
	Hostname string `json:"hostname"`
	// FSID is that of the Ceph whose data it holds, or empty.
	FSID    string `json:"fsid,omitempty"`
	Monitor bool   `json:"monitor,omitempty"`
	// OSDs are the UUIDs of those whose disk or file the values still ask for.
	OSDs    []string `json:"osds,omitempty"`
	Problem string   `json:"problem,omitempty"`
}

// Summary is what the node of the leading monitor says of them all.
type Summary struct {
	// Needed says, by node, why Ceph cannot do without it.
	Needed map[string]string `json:"needed,omitempty"`
	// Members are the nodes that have a monitor or an OSD.
	Members []string `json:"members,omitempty"`
	// Notes say what keeps Ceph from being as the values ask, and what to do.
	Notes []string `json:"notes,omitempty"`
	// Directory is where on each node the data is.
	Directory string `json:"directory,omitempty"`
}

// State is the whole ConfigMap.
type State struct {
	// Reports is by node.
	Reports map[string]Report `json:"reports"`
	Summary Summary           `json:"summary"`
}

// Store reads and writes the ConfigMap.
type Store struct {
	Client *kube.Client
	Name   types.NamespacedName
}

// Read returns an empty state if there is no ConfigMap yet.
func (s Store) Read(ctx context.Context) (State, error) {
	configMap, err := s.Client.ConfigMaps.In(s.Name.Namespace).Get(ctx, s.Name.Name)
	switch {
	case apierrors.IsNotFound(err):
		return Parse(nil)
	case err != nil:
		return State{}, err
	}
	state, err := Parse(configMap.Data)
	if err != nil {
		return State{}, fmt.Errorf("ConfigMap %s: %w", s.Name, err)
	}
	return state, nil
}

// Parse reads the ConfigMap's entries.
func Parse(entries map[string]string) (State, error) {
	state := State{Reports: map[string]Report{}}
	for key, text := range entries {
		var err error
		if node, isReport := strings.CutPrefix(key, reportPrefix); isReport {
			var report Report
			err = json.Unmarshal([]byte(text), &report)
			state.Reports[node] = report
		} else if key == summaryKey {
			err = json.Unmarshal([]byte(text), &state.Summary)
		}
		if err != nil {
			return State{}, fmt.Errorf("entry %s: %w", key, err)
		}
	}
	return state, nil
}

// PutReport replaces a node's report.
func (s Store) PutReport(ctx context.Context, node string, report Report) error {
	return put(ctx, s, reportPrefix+node, report)
}

// PutSummary replaces the summary.
func (s Store) PutSummary(ctx context.Context, summary Summary) error {
	return put(ctx, s, summaryKey, summary)
}

// Forget removes a node's report.
func (s Store) Forget(ctx context.Context, node string) error {
	return s.Client.RemoveEntry(ctx, s.meta(), reportPrefix+node)
}

func put[T Report | Summary](ctx context.Context, s Store, key string, value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return s.Client.SetEntry(ctx, s.meta(), key, string(text))
}

func (s Store) meta() metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: s.Name.Namespace, Name: s.Name.Name}
}
