package admin

import (
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
)

func TestCephStatusInWords(t *testing.T) {
	const gib = 1 << 30
	for want, change := range map[string]func(*CephStatus){
		"3, on 3 nodes: any one node may fail": func(*CephStatus) {},
		"1Gi stored, and 18Gi more fits":       (*CephStatus).limitRoom,
		"one copy: if a disk is lost":          func(s *CephStatus) { s.Pools[0].Copies = 1 },
		"2 copies and 1 monitor: no volume works while the node of monitor a": func(s *CephStatus) {
			s.Pools[0].Copies, s.Monitors = 2, s.Monitors[:1]
		},
		"degraded: volumes work": func(s *CephStatus) { s.Checks = []ceph.HealthCheck{{Code: "OSD_DOWN"}} },
		"stalled: some volumes":  func(s *CephStatus) { s.Checks = []ceph.HealthCheck{{Code: "OSD_DOWN"}, {Code: "PG_AVAILABILITY"}} },
		"60% of the objects' copies are in place, 300 are missing and 100 are to move; copying 8Mi/s, for about 3m21s more": func(s *CephStatus) {
			s.Recovery = ceph.Recovery{Missing: 300, Misplaced: 100, Total: 1000, PerSecond: 2, BytesPerSecond: 8 << 20}
		},
	} {
		status := &CephStatus{Pools: []CephPool{
			{Name: "rbd", Copies: 3, Stored: gib, Available: 200 * gib}, {Name: "local-a", Copies: 1, Stored: 5 * gib, Local: true},
		}}
		status.Monitors = []string{"a", "b", "c"}
		status.Hosts = []ceph.Host{{Name: "a", Bytes: 500 * gib}, {Name: "b", Bytes: 20 * gib}, {Name: "c", Bytes: 100 * gib}}
		if change(status); !strings.Contains(status.String(), want) {
			t.Errorf("the status lacks %q:\n%s", want, status)
		}
	}
}
