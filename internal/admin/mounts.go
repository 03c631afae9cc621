package admin

import (
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
)

// mountsOf is clientsOf for a CephFS volume: the sessions of its holders, and of others that have mounted its folder.
// It returns none if the MDS has not answered.
func mountsOf(s *ceph.Session, e entry) ([]Client, error) {
	if e.rec == nil || e.daemons.mds != nil {
		return []Client{}, nil
	}
	// Read the record after the sessions, so that a client which has just registered is not called foreign.
	_, rec, err := state.Lookup(s, e.at)
	if rec == nil {
		return []Client{}, err
	}
	clients := clientsAmong(e.daemons.sessions, rec)
	if !slices.ContainsFunc(clients, func(c Client) bool { return c.Owner == OwnerForeign }) {
		return clients, nil
	}
	others, othersErr := everyVolume(s)
	nodes, nodesErr := state.Nodes.List(s, "", "", 0)
	return withoutOurOwn(clients, rec, others, nodes), errors.Join(othersErr, nodesErr)
}

func clientsAmong(sessions []cephfs.Session, rec *record.Record) []Client {
	clients := []Client{}
	for _, session := range sessions {
		client := Client{
			Address: session.Address, Name: session.Name, Watching: session.Open,
			Host: session.Host, Root: session.Root,
		}
		client.Owner, client.Node = ownerOf(rec, nil, session.Address)
		fenced := func(t record.Target) bool { return t.Address == session.Address }
		if client.Owner != OwnerHolder && !slices.ContainsFunc(rec.PendingFences, fenced) {
			// A view's folder is its source's, and whoever mounts that does not use the view.
			if rec.Spec.IsView() || !isWithin(session.Root, rec.Spec.Subvolume.Path) {
				continue
			}
			client.Owner = OwnerForeign
		}
		// A client has a session with each active MDS.
		if !slices.ContainsFunc(clients, func(c Client) bool { return c.Address == client.Address }) {
			clients = append(clients, client)
		}
	}
	return clients
}

func isWithin(inner, folder string) bool {
	return inner != "" && folder != "" && strings.HasPrefix(path.Clean(inner)+"/", strings.TrimSuffix(folder, "/")+"/")
}

// withoutOurOwn sorts out the clients that only look foreign: the mounts of other volumes, as where one static PV's
// folder is inside another's, and those that a holder is about to register.
func withoutOurOwn(clients []Client, rec *record.Record, volumes []entry, nodes []state.Row[state.Node]) []Client {
	kept := []Client{}
	for _, client := range clients {
		holds := func(e entry) bool {
			owner, _ := ownerOf(e.rec, nil, client.Address)
			return owner == OwnerHolder
		}
		stages := func(node state.Row[state.Node]) bool {
			return node.Value.Boot.Host == client.Address.Host() && slices.ContainsFunc(rec.Holders,
				func(h record.Holder) bool {
					return h.Node == node.Key && h.State == record.Granted && h.Client == nil
				})
		}
		switch {
		case client.Owner != OwnerForeign:
		case slices.ContainsFunc(volumes, holds):
			continue
		case slices.ContainsFunc(nodes, stages):
			client.Owner = OwnerStaging
		}
		kept = append(kept, client)
	}
	return kept
}

func (p *page) mounts(clients []Client, instance string) {
	var rows [][]string
	for _, c := range clients {
		session := "stale"
		if c.Watching {
			session = "open"
		}
		rows = append(rows, []string{string(c.Address), c.Name, c.Host, c.describeOwner(instance), session, c.Root})
	}
	p.table([]string{"CLIENT", "NAME", "HOST", "OWNER", "SESSION", "MOUNTED"}, rows)
}
