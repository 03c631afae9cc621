package ceph_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

const oneCluster = `[{"clusterID":"lab","monitors":["10.0.0.1:6789"]}]`

func TestClusterFileHasASizeLimit(t *testing.T) {
	config := ceph.Config{ClusterFile: filepath.Join(t.TempDir(), "config.json")}
	for size, fits := range map[int]bool{ceph.MaxFileSize: true, ceph.MaxFileSize + 1: false} {
		if err := os.WriteFile(config.ClusterFile, []byte(oneCluster+strings.Repeat(" ", size-len(oneCluster))), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := config.Clusters(); (err == nil) != fits {
			t.Errorf("%d bytes: got %v", size, err)
		}
	}
}

// Each accepted cluster must give ids that read back, and monitors that are safe in an option string.
func FuzzParseClusters(f *testing.F) {
	f.Add(oneCluster)
	f.Add(`[{"clusterID":"a","monitors":["[v2:[fd00::1]:3300,v1:[fd00::1]:6789], mon.example;fd00::2"],"rbd":{"radosNamespace":"ns"}}]`)
	f.Fuzz(func(t *testing.T, text string) {
		clusters, err := ceph.ParseClusters(text)
		if err == nil && len(clusters) == 0 {
			t.Fatal("no cluster and no error")
		}
		for _, cluster := range clusters {
			id := volume.ID{Place: volume.Place{Cluster: cluster.ID, Namespace: cluster.Namespace}, Image: "10226b8b4567"}
			if _, err := volume.ParseID(id.String()); err != nil {
				t.Fatal(err)
			}
			if monitors := strings.Join(cluster.Monitors, ","); monitors == "" || strings.ContainsAny(monitors, " \t\n\x00=;$") {
				t.Fatalf("monitors %q are accepted", monitors)
			}
		}
	})
}
