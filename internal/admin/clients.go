package admin

import (
	"errors"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Owner says whose a Ceph client is.
type Owner string

// The owners. A leftover is a dead client of Palisade's, or a blocklisted one, which the next publish clears away.
const (
	OwnerHolder     Owner = "holder"
	OwnerController Owner = "controller"
	OwnerMirror     Owner = "mirror"
	OwnerStaging    Owner = "staging"
	OwnerLeftover   Owner = "leftover"
	OwnerForeign    Owner = "foreign"
	OwnerUnknown    Owner = "unknown"
)

// Client is a Ceph client that watches an image or holds its lock. On CephFS, Watching means an open session.
type Client struct {
	Address  entity.Address `json:"address"`
	Name     string         `json:"name"`
	Owner    Owner          `json:"owner"`
	Node     string         `json:"node,omitempty"`
	Kernel   bool           `json:"kernel"`
	Watching bool           `json:"watching"`
	Locking  bool           `json:"locking"`
	LockID   string         `json:"lockID,omitempty"`
	// Host and Root are the machine of a CephFS client and the folder that it has mounted, as the client says.
	Host string `json:"host,omitempty"`
	Root string `json:"root,omitempty"`
}

func (c Client) describeOwner(instance string) string {
	return strings.TrimSpace(string(c.Owner) + " " + plainName(c.Node, instance))
}

func (c Client) user() entity.User {
	return entity.User{
		Address: c.Address, Name: c.Name, Kernel: c.Kernel, Watching: c.Watching, Locking: c.Locking, LockID: c.LockID,
	}
}

// clientsOf judges the image's users as a publish would.
func clientsOf(s *ceph.Session, e entry) ([]Client, error) {
	if e.at.OnCephFS() {
		return mountsOf(s, e)
	}
	clients := []Client{}
	v, err := e.open(s)
	if err != nil {
		return nil, err
	}
	users, err := v.Users()
	if errors.Is(err, volume.ErrNotFound) {
		return clients, nil
	}
	if err != nil {
		return nil, err
	}
	// Read the record after the users, so that a client which has just registered is not called foreign.
	rec, err := v.Load()
	var foreign []record.ForeignClient
	if err == nil && len(rec.ForeignClients(users)) > 0 {
		foreign, err = v.Identify(rec.ForeignClients(users))
	}
	if err != nil && !errors.Is(err, record.ErrUnreadable) {
		return nil, err
	}
	for _, user := range users {
		client := Client{
			Address: user.Address, Name: user.Name, Kernel: user.Kernel,
			Watching: user.Watching, Locking: user.Locking, LockID: user.LockID,
		}
		client.Owner, client.Node = ownerOf(rec, foreign, user.Address)
		clients = append(clients, client)
	}
	return clients, nil
}

func ownerOf(rec *record.Record, foreign []record.ForeignClient, address entity.Address) (owner Owner, node string) {
	if rec == nil {
		return OwnerUnknown, ""
	}
	if i := slices.IndexFunc(rec.Holders, func(h record.Holder) bool { return h.Uses(address) }); i >= 0 {
		return OwnerHolder, rec.Holders[i].Node
	}
	i := slices.IndexFunc(foreign, func(c record.ForeignClient) bool { return c.Address == address })
	if i < 0 {
		return OwnerLeftover, ""
	}
	switch verdict := rec.Judge(foreign[i], 0); {
	case verdict == record.ThirdParty:
		return OwnerForeign, ""
	case verdict != record.Harmless || foreign[i].Blocklisted:
		return OwnerLeftover, ""
	case foreign[i].Controller:
		return OwnerController, ""
	case foreign[i].Mirror:
		return OwnerMirror, ""
	}
	return OwnerStaging, ""
}

func (p *page) clients(clients []Client, instance string) {
	var rows [][]string
	for _, c := range clients {
		kind, watch := "librbd", "no"
		if c.Kernel {
			kind = "kernel"
		}
		if c.Watching {
			watch = "yes"
		}
		rows = append(rows, []string{string(c.Address), c.Name, kind, c.describeOwner(instance), watch, c.LockID})
	}
	p.table([]string{"CLIENT", "NAME", "KIND", "OWNER", "WATCHING", "LOCK"}, rows)
}
