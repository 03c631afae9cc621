package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
)

// Listing says whether the blocklist holds a fence.
type Listing string

// Controllers put back a missing entry. A short one was made by someone else before Palisade's own.
const (
	Listed         Listing = "listed"
	ListingShort   Listing = "short"
	ListingMissing Listing = "missing"
	ListingUnknown Listing = "unknown"
)

var listings = map[record.BlocklistStatus]Listing{record.ListedForYears: Listed, record.ListedBriefly: ListingShort, record.Unlisted: ListingMissing}

// Fence is one entry of the ledger.
type Fence struct {
	Client    entity.Address `json:"client"`
	Cluster   string         `json:"cluster"`
	Node      string         `json:"node,omitempty"`
	Volume    string         `json:"volume,omitempty"`
	VolumeID  string         `json:"volumeID,omitempty"`
	Time      time.Time      `json:"time"`
	Reason    string         `json:"reason"`
	Blocklist Listing        `json:"blocklist"`
	// Gone is set if the client's machine has booted since, so that the entry can be pruned.
	Gone bool `json:"gone"`
	// Proof says how the client is known to be gone. PruneAt is a day after a controller first saw that.
	Proof   state.Proof `json:"proof,omitempty"`
	PruneAt time.Time   `json:"pruneAt,omitzero"`
	// Problem says why the blocklist is unknown.
	Problem string `json:"problem,omitempty"`

	noted   state.Fence
	problem error
}

// Ledger is every fence, newest first.
type Ledger struct {
	Fences []Fence `json:"fences"`
}

// Fences reads the ledger, and holds it against the blocklist.
func (a *Admin) Fences(ctx context.Context) (*Ledger, error) {
	fences, err := ask(ctx, a, func(s *ceph.Session) ([]Fence, error) { return readFences(s, anyFence) })
	return &Ledger{Fences: fences}, err
}

func anyFence(Fence) bool { return true }

// blocklists reads the blocklist of each cluster once. One that cannot be read leaves the others to be listed.
type blocklists map[string]blocklist

type blocklist struct {
	ceph.Blocklist
	problem error
}

// listing returns ListingUnknown with the reason, or another listing and nil.
func (b blocklists) listing(s *ceph.Session, cluster string, address entity.Address) (Listing, error) {
	list, read := b[cluster]
	if !read {
		var link *ceph.Link
		if link, list.problem = s.Link(cluster); list.problem == nil {
			list.Blocklist, list.problem = link.Blocklist()
		}
		b[cluster] = list
	}
	if list.problem != nil {
		return ListingUnknown, list.problem
	}
	return listings[record.StatusIn(list.Blocklist, address, time.Now())], nil
}

func readFences(s *ceph.Session, wanted func(Fence) bool) ([]Fence, error) {
	rows, boots, err := state.ReadLedger(s)
	if err != nil {
		return nil, err
	}
	fences, lists := []Fence{}, blocklists{}
	for _, row := range rows {
		noted := row.Value
		f := Fence{
			Client: noted.Address, Cluster: noted.Cluster, Node: noted.Node, Volume: noted.Volume, VolumeID: noted.VolumeID,
			Time: noted.Time, Reason: noted.Reason, Proof: noted.Proof, PruneAt: noted.PruneAt(), noted: noted,
		}
		if row.Err != nil {
			cluster, address, _ := strings.Cut(row.Key, "/")
			f = Fence{Client: entity.Address(address), Cluster: cluster, Reason: row.Err.Error()}
		} else if boots.Rebooted(noted) {
			f.Gone, f.Proof = true, cmp.Or(f.Proof, state.Rebooted)
		}
		if !wanted(f) {
			continue
		}
		if f.Blocklist, f.problem = lists.listing(s, f.Cluster, f.Client); f.problem != nil {
			f.Problem = f.problem.Error()
		}
		fences = append(fences, f)
	}
	slices.SortStableFunc(fences, func(a, b Fence) int { return b.Time.Compare(a.Time) })
	return fences, nil
}

// Prune plans to lift the fences whose clients are proved gone, and to drop the connections that controllers can never use again.
func (a *Admin) Prune(ctx context.Context) (*Plan, error) {
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		fences, err := readFences(s, anyFence)
		if err != nil {
			return nil, err
		}
		plan := newPlan()
		for _, f := range fences {
			plan.noteUnread(f.problem)
			if f.Blocklist == ListingUnknown {
				continue
			}
			why, err := f.whyLift(s)
			plan.noteUnread(err)
			if why != "" {
				plan.add(Step{
					Action: "lift", Volume: f.VolumeID, Node: f.Node, Client: f.Client,
					Description: fmt.Sprintf("lift the fence of client %s: node %q %s", f.Client, f.Node, why),
				}, f.noted.Lift)
			}
		}
		if kept := len(fences) - len(plan.Steps); kept > 0 {
			plan.Notes = []string{fmt.Sprintf("Kept %s: a client may write until its node has booted anew, "+
				"or for a day after its node has torn the mapping down.", count(kept, "fence"))}
		}
		return plan, plan.dropConnections(s)
	})
}

// noteUnread has the plan do the rest, and then fail, if a blocklist or record that should be readable is not.
func (p *Plan) noteUnread(problem error) {
	if p.incomplete == nil && !errors.Is(problem, ceph.ErrUnknownCluster) {
		p.incomplete = problem
	}
}

// whyLift returns what the client's node has done that lets the fence be lifted now, or "".
func (f Fence) whyLift(s *ceph.Session) (string, error) {
	if f.Gone {
		return "has booted since", nil
	}
	// A mapping that was killed may have writes in flight, so an operator cannot cut its day short.
	if !f.noted.Due(time.Now()) {
		return "", nil
	}
	if needed, err := f.noted.Needed(s); needed || err != nil {
		return "", err
	}
	return "tore its mapping down over a day ago", nil
}

// dropConnections takes only those that are blocklisted for years. Any other may be
// alive, or may have left a lock, and without its row would be taken for a foreign client.
func (p *Plan) dropConnections(s *ceph.Session) error {
	connections, connectionsErr := state.Controllers.List(s, "", "", 0)
	claims, claimsErr := state.Leases.List(s, "", "", 0)
	if err := errors.Join(connectionsErr, claimsErr); err != nil {
		return err
	}
	lists := blocklists{}
	for _, row := range connections {
		address := row.Value.Address
		// The next owner of a claim needs the row, to recognise what this one left half made.
		if row.Err != nil || slices.ContainsFunc(claims, func(c state.Row[fencing.Lease]) bool { return c.Value.Owner == address }) {
			continue
		}
		cluster, _, _ := strings.Cut(row.Key, "/")
		listing, problem := lists.listing(s, cluster, address)
		p.noteUnread(problem)
		if listing == Listed {
			p.add(Step{Action: "drop-connection", Client: address, Description: fmt.Sprintf("forget the controller's connection %s, which stays blocklisted", address)},
				func(s *ceph.Session) error { return state.Controllers.Drop(s, row) })
		}
	}
	return nil
}

func (l *Ledger) String() string {
	var out page
	if len(l.Fences) == 0 {
		out.line("No client has been fenced.")
	}
	out.fences(l.Fences)
	var problems []string
	for _, f := range l.Fences {
		if f.Problem != "" && !slices.Contains(problems, f.Problem) {
			problems = append(problems, f.Problem)
		}
	}
	out.list("Problems:", problems)
	return out.String()
}

func (p *page) fences(fences []Fence) {
	var rows [][]string
	for _, f := range fences {
		state := string(f.Blocklist)
		if f.Gone {
			state += ", gone"
		}
		pruneAt := ""
		if !f.PruneAt.IsZero() {
			pruneAt = stamp(f.PruneAt)
		}
		rows = append(rows, []string{
			stamp(f.Time), string(f.Client), f.Node, f.Volume, state, string(f.Proof), pruneAt, f.Reason,
		})
	}
	p.table([]string{"FENCED", "CLIENT", "NODE", "VOLUME", "BLOCKLIST", "PROOF", "PRUNE AT", "REASON"}, rows)
}
