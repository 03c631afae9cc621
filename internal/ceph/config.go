// Package ceph wraps go-ceph: connections that can be replaced, calls that
// keep to a deadline, errors with a kind, and a way around each known trap.
package ceph

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

// MaxFileSize bounds the cluster file and the files of a Secret.
const MaxFileSize = 1 << 20

// ErrUnknownCluster is in the error for a clusterID that the cluster file lacks.
var ErrUnknownCluster = errors.New("not in the cluster file")

// Config says where the driver finds its clusters and its own key. The files
// are read at each use, so a change applies without a restart.
type Config struct {
	ClusterFile    string
	CredentialsDir string
	// HomeCluster holds StatePool and serves classes that name no cluster. Empty means the file's first.
	HomeCluster string
	StatePool   string
	// Fixed, where set, is the only cluster and key, in place of the two files.
	Fixed *Login
}

// Cluster is one entry of the cluster file.
type Cluster struct {
	ID        string
	Monitors  []string
	Namespace string
}

// Clusters reads the cluster file.
func (c Config) Clusters() ([]Cluster, error) {
	if c.Fixed != nil {
		return []Cluster{c.Fixed.Cluster}, nil
	}
	text, err := readText(c.ClusterFile)
	var clusters []Cluster
	if err == nil {
		clusters, err = ParseClusters(text)
	}
	if err != nil {
		return nil, volume.ErrRefused.Errorf("cluster file %s: %w", c.ClusterFile, err)
	}
	return clusters, nil
}

// Cluster returns the cluster of that id, or the home cluster for "".
func (c Config) Cluster(id string) (Cluster, error) {
	clusters, err := c.Clusters()
	if err != nil {
		return Cluster{}, err
	}
	id = cmp.Or(id, c.HomeCluster, clusters[0].ID)
	var known []string
	for _, cluster := range clusters {
		if cluster.ID == id {
			return cluster, nil
		}
		known = append(known, cluster.ID)
	}
	return Cluster{}, volume.ErrInvalid.Errorf("clusterID %q is %w: allowed are %s", id, ErrUnknownCluster, strings.Join(known, ", "))
}

// ParseClusters reads ceph-csi's config.json, and passes over the keys that Palisade has no use for.
func ParseClusters(text string) ([]Cluster, error) {
	const form = `[{"clusterID":"id","monitors":["10.0.0.1:6789"]}]`
	var entries []struct {
		ClusterID      string
		Monitors       []string
		RadosNamespace string // where older files have it
		RBD            struct{ RadosNamespace string }
	}
	if err := json.Unmarshal([]byte(volume.Clean(text)), &entries); err != nil {
		return nil, fmt.Errorf("%w; the form is %s", err, form)
	}
	if len(entries) == 0 {
		return nil, fmt.Errorf("it lists no cluster; the form is %s", form)
	}
	var clusters []Cluster
	seen := map[string]bool{}
	for i, entry := range entries {
		cluster := Cluster{ID: volume.Clean(entry.ClusterID), Namespace: volume.Clean(cmp.Or(entry.RBD.RadosNamespace, entry.RadosNamespace))}
		for _, list := range entry.Monitors {
			cluster.Monitors = append(cluster.Monitors, monitorItem.FindAllString(list, -1)...)
		}
		if err := cluster.check(); err != nil {
			return nil, fmt.Errorf("entry %d: %w", i+1, err)
		}
		if seen[cluster.ID] {
			return nil, fmt.Errorf("entry %d: clusterID %q is listed twice", i+1, cluster.ID)
		}
		seen[cluster.ID] = true
		clusters = append(clusters, cluster)
	}
	return clusters, nil
}

var (
	// An item is a vector such as [v2:10.0.0.1:3300,v1:10.0.0.1:6789], or one address.
	monitorItem    = regexp.MustCompile(`\[v[12]:(?:\[[^\]]*\]|[^\]\[])*\]|[^,;\s]+`)
	monitorAddress = regexp.MustCompile(`^(v[12]:)?(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9][A-Za-z0-9.-]*)(:[1-9][0-9]{0,4})?(/0)?$`)
)

func (c *Cluster) check() error {
	if err := volume.CheckWord("clusterID", c.ID); err != nil {
		return err
	}
	if err := volume.CheckWord("radosNamespace", c.Namespace); c.Namespace != "" && err != nil {
		return err
	}
	if len(c.ID)+len(c.Namespace) > volume.MaxPlaceLength {
		return fmt.Errorf("clusterID and radosNamespace together may have %d bytes, as both go into volume ids", volume.MaxPlaceLength)
	}
	if len(c.Monitors) == 0 {
		return fmt.Errorf("cluster %q has no monitors", c.ID)
	}
	for i, monitor := range c.Monitors {
		if address, err := netip.ParseAddr(monitor); err == nil && address.Is6() {
			monitor = "[" + monitor + "]"
		}
		addresses := []string{monitor}
		if strings.HasPrefix(monitor, "[v") && strings.HasSuffix(monitor, "]") {
			addresses = volume.SplitList(monitor[1 : len(monitor)-1])
			monitor = "[" + strings.Join(addresses, ",") + "]"
		}
		if slices.ContainsFunc(addresses, func(address string) bool { return !monitorAddress.MatchString(address) }) {
			return fmt.Errorf("monitor %.80q is not an address such as 10.0.0.1:6789, v2:10.0.0.1:3300, [fd00::1]:6789 or a host name", monitor)
		}
		c.Monitors[i] = monitor
	}
	return nil
}

func readText(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, MaxFileSize+1))
	switch {
	case len(text) > MaxFileSize:
		return "", fmt.Errorf("it has more than %d bytes", MaxFileSize)
	case slices.Contains(text, 0):
		return "", fmt.Errorf("it holds NUL bytes, as UTF-16 does: save it as UTF-8")
	}
	return string(text), err
}
