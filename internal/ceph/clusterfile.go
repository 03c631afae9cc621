package ceph

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

const clusterFileForm = `[{"clusterID":"id","monitors":["10.0.0.1:6789"]}]`

var errNoCluster = errors.New("it lists no cluster; the form is " + clusterFileForm)

// clusterEntry is one entry of the cluster file. With err set, only the ID means anything.
type clusterEntry struct {
	Cluster
	err error
}

// ParseClusters returns the usable clusters of ceph-csi's config.json. It fails only if there is none.
func ParseClusters(text string) ([]Cluster, error) {
	entries, err := parseEntries(text)
	if err != nil {
		return nil, err
	}
	return usable(firstOfEach(entries))
}

// parseEntries reads each entry by itself, and passes over the keys that Palisade has no use for.
func parseEntries(text string) ([]clusterEntry, error) {
	var items []json.RawMessage
	text = cmp.Or(volume.Clean(text), "[]")
	err := json.Unmarshal([]byte(text), &items)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + strings.Count(text[:syntax.Offset], "\n")
		err = fmt.Errorf("line %d is not JSON, which has no comments and no trailing commas: %w", line, err)
	} else if err != nil {
		err = errors.New("it is not a list")
	}
	if err != nil {
		return nil, fmt.Errorf("%w; the form is %s", err, clusterFileForm)
	}
	entries := make([]clusterEntry, len(items))
	for i, item := range items {
		cluster, err := parseCluster(item)
		if err != nil {
			err = fmt.Errorf("entry %d: %w", i+1, err)
		}
		entries[i] = clusterEntry{cluster, err}
	}
	return entries, nil
}

func parseCluster(item json.RawMessage) (Cluster, error) {
	var fields struct {
		ClusterID      string
		Monitors       []string
		RadosNamespace string // where older files have it
		RBD            struct{ RadosNamespace string }
		CephFS         json.RawMessage
	}
	// After a field of the wrong type Unmarshal still fills in the others, so the entry keeps its ID.
	err := json.Unmarshal(item, &fields)
	cluster := Cluster{
		ID:        volume.Clean(fields.ClusterID),
		Monitors:  fields.Monitors,
		Namespace: volume.Clean(cmp.Or(fields.RBD.RadosNamespace, fields.RadosNamespace)),
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return cluster, fmt.Errorf("%s cannot be a JSON %s; the form is %s",
			cmp.Or(wrong.Field, "it"), wrong.Value, clusterFileForm)
	}
	if err == nil {
		err = cluster.check()
	}
	if len(fields.CephFS) > 0 {
		cluster.CephFS.Unreadable = json.Unmarshal(fields.CephFS, &cluster.CephFS) != nil
	}
	return cluster, err
}

// CheckCephFS refuses an entry whose part about CephFS is unusable. Its block volumes are served all the same.
func (c Cluster) CheckCephFS() error {
	err := cmp.Or(volume.CheckWord("subvolumeGroup", c.CephFS.Group()),
		volume.CheckWord("radosNamespace", c.CephFS.Namespace()))
	switch {
	case c.CephFS.Unreadable:
		err = errors.New(`its form is {"subvolumeGroup":"csi"}, where each value is a string`)
	case len(c.ID)+len(c.CephFS.Namespace()) > volume.MaxPlaceLength:
		err = fmt.Errorf("clusterID and radosNamespace together may have %d bytes", volume.MaxPlaceLength)
	case err == nil:
		return nil
	}
	return volume.ErrRefused.Errorf("cephFS in the cluster file's entry for %q: %w", c.ID, err)
}

// firstOfEach drops the later entries of a clusterID, as ceph-csi does.
func firstOfEach(entries []clusterEntry) []clusterEntry {
	seen := map[string]bool{}
	return slices.DeleteFunc(entries, func(entry clusterEntry) bool {
		repeated := seen[entry.ID]
		seen[entry.ID] = true
		return repeated
	})
}

// usable returns the clusters of the good entries. If there is none, it says what is wrong with the first.
func usable(entries []clusterEntry) ([]Cluster, error) {
	var clusters []Cluster
	var firstErr error
	for _, entry := range entries {
		if entry.err == nil {
			clusters = append(clusters, entry.Cluster)
		}
		firstErr = cmp.Or(firstErr, entry.err)
	}
	if len(clusters) == 0 {
		return nil, cmp.Or(firstErr, errNoCluster)
	}
	return clusters, nil
}

// check also rewrites Monitors, to one monitor in each item and in the usual spelling.
func (c *Cluster) check() error {
	if err := volume.CheckWord("clusterID", c.ID); err != nil {
		return err
	}
	if err := volume.CheckWord("radosNamespace", c.Namespace); c.Namespace != "" && err != nil {
		return err
	}
	if len(c.ID)+len(c.Namespace) > volume.MaxPlaceLength {
		return fmt.Errorf("clusterID and radosNamespace together may have %d bytes, as both go into volume ids",
			volume.MaxPlaceLength)
	}
	var err error
	if c.Monitors, err = parseMonitorList(strings.Join(c.Monitors, ",")); err != nil {
		return err
	}
	if len(c.Monitors) == 0 {
		return fmt.Errorf("cluster %q has no monitors", c.ID)
	}
	return nil
}

var (
	// An item is a vector such as [v2:10.0.0.1:3300,v1:10.0.0.1:6789], or one address.
	// A bracket opens a vector unless it holds just an IPv6 address.
	monitorItem = regexp.MustCompile(`\[[0-9A-Fa-f]*:[0-9A-Fa-f:.]*\][^,;\s]*|(\[(?:\[[^\]]*\]|[^\]\[])*\])|[^,;\s]+`)
	// The groups are the protocol, the host and the port.
	monitorAddress = regexp.MustCompile(
		`^(?:(v[12]:)|any:)?(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_][A-Za-z0-9_.-]*)(?::0|(:[1-9][0-9]{0,4}))?(?:/[0-9]+)?$`)
	protocolPrefix = regexp.MustCompile(`^(v[12]:|any:)?`)
)

// parseMonitorList reads a list in the syntax of Ceph's mon_host.
func parseMonitorList(list string) ([]string, error) {
	var monitors []string
	for _, item := range monitorItem.FindAllStringSubmatch(list, -1) {
		addresses, vector := []string{item[0]}, item[1]
		if vector != "" {
			addresses = volume.SplitList(vector[1 : len(vector)-1])
		}
		typed := len(addresses) > 0
		for i, text := range addresses {
			address, ok := parseMonitorAddress(text)
			if !ok {
				return nil, fmt.Errorf("monitor %.80q is not an address such as 10.0.0.1:6789, v2:10.0.0.1:3300, "+
					"[fd00::1]:6789 or a host name", item[0])
			}
			addresses[i] = address
			typed = typed && protocolPrefix.FindString(address) != ""
		}
		if vector != "" && typed {
			addresses = []string{"[" + strings.Join(addresses, ",") + "]"}
		}
		monitors = append(monitors, addresses...)
	}
	return monitors, nil
}

// parseMonitorAddress drops what says nothing: the protocol "any", port 0 and the nonce.
func parseMonitorAddress(text string) (string, bool) {
	protocol := protocolPrefix.FindString(text)
	if address, err := netip.ParseAddr(text[len(protocol):]); err == nil && address.Is6() {
		text = protocol + "[" + text[len(protocol):] + "]"
	}
	parts := monitorAddress.FindStringSubmatch(text)
	if parts == nil {
		return "", false
	}
	return parts[1] + parts[2] + parts[3], true
}
