// Package ceph wraps go-ceph: connections that can be replaced, calls that
// keep to a deadline, errors with a kind, and a way around each known trap.
package ceph

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

// MaxFileSize bounds the cluster file and the files of a Secret.
const MaxFileSize = 1 << 20

// ErrUnknownCluster is in the error for a clusterID that the cluster file lacks, or has a bad entry for.
var ErrUnknownCluster = errors.New("not in the cluster file")

// Config says where the driver finds its clusters and its own key. The files
// are read at each use, so a change applies without a restart.
type Config struct {
	// ClusterFile is ceph-csi's config.json, or a folder of such files.
	ClusterFile    string
	CredentialsDir string
	// CephFSCredentialsDir has the driver's key for CephFS volumes. Where it has none, CredentialsDir serves.
	CephFSCredentialsDir string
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
	CephFS    FilesystemConfig
}

// FilesystemConfig is what an entry of the cluster file says about CephFS. Any field may be empty.
type FilesystemConfig struct {
	SubvolumeGroup, RadosNamespace       string
	KernelMountOptions, FuseMountOptions string
	// Unreadable is set if the JSON has another form.
	Unreadable bool `json:"-"`
}

// Group returns the group of new subvolumes.
func (c FilesystemConfig) Group() string { return cmp.Or(volume.Clean(c.SubvolumeGroup), "csi") }

// Namespace returns the RADOS namespace of the metadata pool that has the records, and ceph-csi's journal.
func (c FilesystemConfig) Namespace() string { return cmp.Or(volume.Clean(c.RadosNamespace), "csi") }

// Clusters returns the usable clusters of the cluster file. It fails only if there is none.
func (c Config) Clusters() ([]Cluster, error) {
	entries, err := c.entries()
	if err != nil {
		return nil, err
	}
	clusters, err := usable(entries)
	if err != nil {
		return nil, volume.ErrRefused.Errorf("cluster file %s: %w", c.ClusterFile, err)
	}
	return clusters, nil
}

// BadClusters says what is wrong with each entry that Clusters leaves out.
func (c Config) BadClusters() []error {
	entries, _ := c.entries() // Clusters reports a file that cannot be read
	var problems []error
	for _, entry := range entries {
		if entry.err != nil {
			problems = append(problems, fmt.Errorf("cluster file %s: %w", c.ClusterFile, entry.err))
		}
	}
	return problems
}

// Cluster returns the cluster of that id, or the home cluster for "".
func (c Config) Cluster(id string) (Cluster, error) {
	entries, err := c.entries()
	if err != nil {
		return Cluster{}, err
	}
	// A bad first entry is still the default: taking the next would move the state to another cluster.
	id = cmp.Or(id, c.HomeCluster, entries[0].ID)
	var known []string
	for _, entry := range entries {
		switch {
		case entry.ID == id && entry.err != nil:
			return Cluster{}, volume.ErrRefused.Errorf("clusterID %q is %w in a usable form: %s: %w",
				id, ErrUnknownCluster, c.ClusterFile, entry.err)
		case entry.ID == id:
			return entry.Cluster, nil
		case entry.err == nil:
			known = append(known, entry.ID)
		}
	}
	if len(known) == 0 {
		_, err := usable(entries)
		return Cluster{}, volume.ErrRefused.Errorf("cluster file %s: %w", c.ClusterFile, err)
	}
	return Cluster{}, volume.ErrInvalid.Errorf("clusterID %q is %w: allowed are %s",
		id, ErrUnknownCluster, strings.Join(known, ", "))
}

// entries returns at least one entry, and one for each clusterID.
func (c Config) entries() ([]clusterEntry, error) {
	if c.Fixed != nil {
		return []clusterEntry{{Cluster: c.Fixed.Cluster}}, nil
	}
	read := readClusterFile
	if info, err := os.Stat(c.ClusterFile); err == nil && info.IsDir() {
		read = readClusterFolder
	}
	entries, err := read(c.ClusterFile)
	if err == nil && len(entries) == 0 {
		err = errNoCluster
	}
	if err != nil {
		return nil, volume.ErrRefused.Errorf("cluster file %s: %w", c.ClusterFile, err)
	}
	return firstOfEach(entries), nil
}

func readClusterFile(path string) ([]clusterEntry, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	return parseEntries(text)
}

// readClusterFolder reads the files *.json in the order of their names.
func readClusterFolder(dir string) ([]clusterEntry, error) {
	files, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var entries []clusterEntry
	found := false
	for _, file := range files {
		if filepath.Ext(file.Name()) != ".json" {
			continue
		}
		more, err := readClusterFile(filepath.Join(dir, file.Name()))
		// When a ConfigMap goes, the kubelet removes its file first and the link to it afterwards.
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
		entries = append(entries, more...)
		found = true
	}
	if !found {
		return nil, errors.New("the folder has no file *.json; with Rook, install into the namespace of its ConfigMaps")
	}
	return entries, nil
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
