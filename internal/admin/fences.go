package admin

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// BlocklistStatus says whether the blocklist holds a fence.
type BlocklistStatus string

// Controllers put back a missing entry. A short entry is one that somebody else had made before Palisade fenced.
const (
	Listed           BlocklistStatus = "listed"
	ListedBriefly    BlocklistStatus = "short"
	Unlisted         BlocklistStatus = "missing"
	BlocklistUnknown BlocklistStatus = "unknown"
)

var blocklistStatuses = map[record.BlocklistStatus]BlocklistStatus{
	record.ListedForYears: Listed,
	record.ListedBriefly:  ListedBriefly,
	record.Unlisted:       Unlisted,
}

// Fence is one entry of the ledger.
type Fence struct {
	Client    entity.Address  `json:"client"`
	Cluster   string          `json:"cluster"`
	Node      string          `json:"node,omitempty"`
	Volume    string          `json:"volume,omitempty"`
	VolumeID  string          `json:"volumeID,omitempty"`
	Time      time.Time       `json:"time"`
	Reason    string          `json:"reason"`
	Blocklist BlocklistStatus `json:"blocklist"`
	// Gone is set if the client's machine has booted since, so that the entry can be pruned.
	Gone bool `json:"gone"`
	// Proof says how the client is known to be gone. PruneAt is a day after a controller first saw that.
	Proof   state.Proof `json:"proof,omitempty"`
	PruneAt time.Time   `json:"pruneAt,omitzero"`
	// Problem says why the blocklist is unknown.
	Problem string `json:"problem,omitempty"`

	stored  state.Fence
	problem error
}

// Ledger is every fence, newest first.
type Ledger struct {
	Fences []Fence `json:"fences"`

	instance string
}

// Fences reads the ledger, and compares it with the blocklist.
func (a *Admin) Fences(ctx context.Context) (*Ledger, error) {
	fences, err := ask(ctx, a, func(s *ceph.Session) ([]Fence, error) { return readFences(s, anyFence) })
	return &Ledger{Fences: fences, instance: a.Instance}, err
}

func anyFence(Fence) bool { return true }

// blocklists caches each cluster's blocklist, or why it cannot be read.
type blocklists map[string]blocklist

type blocklist struct {
	ceph.Blocklist
	problem error
}

// statusOf returns an error only with BlocklistUnknown.
func (b blocklists) statusOf(s *ceph.Session, cluster string, address entity.Address) (BlocklistStatus, error) {
	list, read := b[cluster]
	if !read {
		var link *ceph.Link
		link, list.problem = s.Link(cluster)
		if list.problem == nil {
			list.Blocklist, list.problem = link.Blocklist()
		}
		b[cluster] = list
	}
	if list.problem != nil {
		return BlocklistUnknown, list.problem
	}
	return blocklistStatuses[record.StatusIn(list.Blocklist, address, time.Now())], nil
}

func readFences(s *ceph.Session, wanted func(Fence) bool) ([]Fence, error) {
	rows, boots, err := state.ReadLedger(s)
	if err != nil {
		return nil, err
	}
	fences, lists := []Fence{}, blocklists{}
	for _, row := range rows {
		stored := row.Value
		f := Fence{
			Client: stored.Address, Cluster: stored.Cluster, Node: stored.Node,
			Volume: stored.Volume, VolumeID: stored.VolumeID, Time: stored.Time, Reason: stored.Reason,
			Proof: stored.Proof, PruneAt: stored.PruneAt(), stored: stored,
		}
		if row.Err != nil {
			cluster, address, _ := strings.Cut(row.Key, "/")
			f = Fence{Client: entity.Address(address), Cluster: cluster, Reason: row.Err.Error()}
		} else if boots.Rebooted(stored) {
			f.Gone, f.Proof = true, cmp.Or(f.Proof, state.Rebooted)
		}
		if !wanted(f) {
			continue
		}
		f.Blocklist, f.problem = lists.statusOf(s, f.Cluster, f.Client)
		if f.problem != nil {
			f.Problem = f.problem.Error()
		}
		fences = append(fences, f)
	}
	slices.SortStableFunc(fences, func(a, b Fence) int { return b.Time.Compare(a.Time) })
	return fences, nil
}

func (l *Ledger) String() string {
	var out page
	if len(l.Fences) == 0 {
		out.line("No client has been fenced.")
	}
	out.fences(l.Fences, l.instance)
	var problems []string
	for _, f := range l.Fences {
		if f.Problem != "" && !slices.Contains(problems, f.Problem) {
			problems = append(problems, f.Problem)
		}
	}
	out.list("Problems:", problems)
	return out.String()
}

func (p *page) fences(fences []Fence, instance string) {
	var rows [][]string
	for _, f := range fences {
		status := string(f.Blocklist)
		if f.Gone {
			status += ", gone"
		}
		pruneAt := ""
		if !f.PruneAt.IsZero() {
			pruneAt = stamp(f.PruneAt)
		}
		rows = append(rows, []string{
			stamp(f.Time), string(f.Client), plainName(f.Node, instance), f.Volume,
			status, string(f.Proof), pruneAt, volume.PlainNodeNames(f.Reason, instance),
		})
	}
	p.table([]string{"FENCED", "CLIENT", "NODE", "VOLUME", "BLOCKLIST", "PROOF", "PRUNE AT", "REASON"}, rows)
}
