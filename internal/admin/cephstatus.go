package admin

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/kube/bundledstate"
	"github.com/palisade-csi/palisade/internal/volume"
)

// CephStatus is the cluster itself, without the driver's volumes.
type CephStatus struct {
	ceph.Health
	Pools []CephPool `json:"pools"`
	// Notes are the bundled Ceph's, on what keeps it from being as the values ask.
	Notes []string `json:"notes"`
}

// CephPool is one pool. Its figures are of data, without the further copies.
type CephPool struct {
	Name      string `json:"name"`
	Copies    int    `json:"copies"`
	Stored    int64  `json:"stored"`
	Available int64  `json:"available"`
	// Local is set for a pool of the bundled Ceph that is meant to have one copy.
	Local bool `json:"local,omitempty"`
}

// CephStatus asks only the monitors. Where they do not answer, the error has what the bundled Ceph's nodes say.
func (a *Admin) CephStatus(ctx context.Context) (*CephStatus, error) {
	state := a.bundledState(ctx)
	notes := append([]string{}, state.Summary.Notes...)
	for _, node := range slices.Sorted(maps.Keys(state.Reports)) {
		if problem := state.Reports[node].Problem; problem != "" {
			notes = append(notes, "node "+node+": "+problem)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	status, err := fromCluster(ctx, a, "", a.readCephStatus)
	if err != nil {
		return nil, fmt.Errorf("%w%s", explainUnreachable(err), printable(strings.Join(append([]string{""}, notes...), "; ")))
	}
	status.Notes = notes
	return status, nil
}

func (a *Admin) readCephStatus(link *ceph.Link) (*CephStatus, error) {
	health, err := link.Health()
	if err != nil {
		return nil, err
	}
	pools, err := link.Pools()
	if err != nil {
		return nil, err
	}
	usages, err := link.Usages()
	status := &CephStatus{Health: health, Pools: []CephPool{}}
	for _, pool := range pools {
		usage := usages[pool.ID]
		status.Pools = append(status.Pools,
			CephPool{pool.Name, pool.Replicas, usage.Stored, usage.Available, a.isLocalPool(pool.Name)})
	}
	if a.isBundled() { // another Ceph may have other failure domains
		status.limitRoom()
	}
	return status, err
}

func (a *Admin) isBundled() bool { return a.BundledCeph.Name != "" }

func (a *Admin) isLocalPool(name string) bool {
	return a.isBundled() && strings.HasPrefix(name, bundledstate.LocalPrefix)
}

func (a *Admin) bundledState(ctx context.Context) (state bundledstate.State) {
	if !a.isBundled() || a.Kube == nil {
		return state
	}
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	state, err := bundledstate.Store{Client: a.Kube, Name: a.BundledCeph}.Read(ctx)
	if err != nil {
		a.Warn("could not read what the storage nodes say: " + err.Error())
	}
	return state
}

// copies is the fewest that a pool keeps, the local ones apart.
func (s *CephStatus) copies() (fewest int) {
	for _, pool := range s.Pools {
		if !pool.Local && (fewest == 0 || pool.Copies < fewest) {
			fewest = pool.Copies
		}
	}
	return min(fewest, len(s.Hosts))
}

// weakness says what the cluster is not built to survive, or returns "".
func (s *CephStatus) weakness() string {
	switch {
	case s.copies() < 2:
		return "one copy: if a disk is lost, so are the volumes, and none works while its node is down"
	case len(s.Monitors) < 3:
		return fmt.Sprintf("%d copies and %s: no volume works while the node of monitor %s is down",
			s.copies(), count(len(s.Monitors), "monitor"), strings.Join(s.Monitors, " or "))
	}
	return ""
}

func (s *CephStatus) healthInWords() string {
	switch {
	case len(s.Stalled()) > 0:
		return "stalled: some volumes cannot be used now"
	case len(s.Degraded()) > 0:
		return "degraded: volumes work, but another failure may stop them"
	case len(s.NearlyFull()) > 0:
		return "nearly full: add a disk, or delete volumes and snapshots"
	case len(s.Checks) > 0:
		return "volumes work, and Ceph has warnings"
	}
	return "healthy"
}

func (s *CephStatus) copiesInWords() string {
	switch {
	case len(s.Pools) == 0:
		return "there is no pool yet"
	case s.weakness() != "":
		return s.weakness()
	case len(s.Degraded()) > 0:
		return fmt.Sprintf("%d are wanted, on %s", s.copies(), count(len(s.Hosts), "node"))
	}
	return fmt.Sprintf("%d, on %s: any one node may fail", s.copies(), count(len(s.Hosts), "node"))
}

// mostData is how much fits with each copy on another host. Ceph's own figure overlooks a host that is much smaller.
func (s *CephStatus) mostData() int64 {
	const fullRatio = 0.95
	var sizes []int64
	var rest int64
	for _, host := range s.Hosts {
		sizes, rest = append(sizes, host.Bytes), rest+host.Bytes
	}
	slices.Sort(sizes)
	most := rest
	// A host holds one copy at most, so the others must hold all the other copies.
	for i := range s.copies() {
		most = min(most, rest/int64(s.copies()-i))
		rest -= sizes[len(sizes)-1-i]
	}
	return int64(fullRatio * float64(most))
}

// room sums up the pools but the local ones. They share their disks.
func (s *CephStatus) room() (stored, available int64) {
	for _, pool := range filter(s.Pools, func(pool CephPool) bool { return !pool.Local }) {
		stored, available = stored+pool.Stored, max(available, pool.Available)
	}
	return stored, available
}

// limitRoom corrects the pools' figures by mostData.
func (s *CephStatus) limitRoom() {
	stored, _ := s.room()
	for i, pool := range s.Pools {
		if !pool.Local {
			s.Pools[i].Available = min(pool.Available, max(s.mostData()-stored, 0))
		}
	}
}

func (s *CephStatus) roomInWords() string {
	stored, available := s.room()
	return fmt.Sprintf("%s stored, and %s more fits", volume.RoughSize(stored), volume.RoughSize(available))
}

func (s *CephStatus) recoveryInWords() string {
	r := s.Recovery
	if r.Total == 0 {
		return "nothing is left to copy"
	}
	progress := fmt.Sprintf("%d%% of the objects' copies are in place, %d are missing and %d are to move",
		max(r.Total-r.Missing-r.Misplaced, 0)*100/r.Total, r.Missing, r.Misplaced)
	if r.Left() == 0 {
		return progress + "; none is being copied now"
	}
	return fmt.Sprintf("%s; copying %s/s, for about %s more",
		progress, volume.RoughSize(r.BytesPerSecond), duration.HumanDuration(r.Left()))
}

func (s *CephStatus) nodeRows() (rows [][]string) {
	for _, host := range s.Hosts {
		var monitor string
		if slices.Contains(s.Quorum, host.Name) {
			monitor = "up"
		} else if slices.Contains(s.Monitors, host.Name) {
			monitor = "down"
		}
		osds := fmt.Sprintf("%d of %d up", host.OSDsUp, len(host.OSDs))
		rows = append(rows, []string{host.Name, monitor, osds, volume.RoughSize(host.Bytes)})
	}
	return rows
}

func (s *CephStatus) String() string {
	var out page
	out.table(nil, [][]string{
		{"Health:", s.healthInWords()}, {"Copies:", s.copiesInWords()},
		{"Room:", s.roomInWords()}, {"Recovery:", s.recoveryInWords()},
	})
	out.table([]string{"NODE", "MONITOR", "OSDS", "SIZE"}, s.nodeRows())
	var pools [][]string
	for _, pool := range s.Pools {
		pools = append(pools, []string{
			pool.Name, strconv.Itoa(pool.Copies), volume.RoughSize(pool.Stored), volume.RoughSize(pool.Available),
		})
	}
	out.table([]string{"POOL", "COPIES", "STORED", "FREE"}, pools)
	var warnings []string
	for _, check := range s.Checks {
		warnings = append(warnings, check.Message+" ("+check.Code+")")
	}
	out.list("Ceph says:", warnings)
	out.list("To finish:", s.Notes)
	return out.String()
}

// checkBundledCeph says what the chart's own Ceph would not survive, as nobody else watches it.
func checkBundledCeph(ctx context.Context, d *Doctor) error {
	if !d.isBundled() {
		return nil
	}
	status, err := d.CephStatus(ctx)
	if err != nil {
		return err
	}
	if weakness := status.weakness(); weakness != "" {
		d.report(Warning, "the lab Ceph has "+weakness, "list three nodes in the chart's lab.nodes")
	}
	for _, message := range slices.Concat(status.Degraded(), status.NearlyFull(), status.Notes) {
		d.report(Warning, message, `see "palisade ceph status"`)
	}
	d.allWell("the lab Ceph has " + strconv.Itoa(status.copies()) + " copies, and any one node may fail")
	return nil
}
