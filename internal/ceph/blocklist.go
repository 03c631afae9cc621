package ceph

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// MonitorCaps are the monitor caps that fencing needs.
const MonitorCaps = `profile rbd, allow command "osd blocklist"`

// Blocklist holds the expiry of each listed address.
type Blocklist map[entity.Address]time.Time

// Blocklist reads the cluster's blocklist.
func (l *Link) Blocklist() (Blocklist, error) {
	reply, err := query[json.RawMessage](l, command{Prefix: "osd blocklist ls"})
	if err != nil {
		return nil, l.needsCap(err)
	}
	return parseBlocklist(reply)
}

func parseBlocklist(reply []byte) (Blocklist, error) {
	// Older releases print the list bare, newer ones in an object.
	var list struct {
		Blocklist []struct{ Addr, Until string }
	}
	if json.Unmarshal(reply, &list.Blocklist) != nil {
		if err := json.Unmarshal(reply, &list); err != nil {
			return nil, fmt.Errorf("the blocklist: %w", err)
		}
	}
	blocklist := make(Blocklist, len(list.Blocklist))
	for _, entry := range list.Blocklist {
		address, err := entity.ParseAddress(entry.Addr)
		if err != nil {
			continue // not a client's, so not one that we ask about
		}
		if blocklist[address], err = time.Parse("2006-01-02T15:04:05.999999Z0700", entry.Until); err != nil {
			return nil, fmt.Errorf("the blocklist entry of %s: %w", address, err)
		}
	}
	return blocklist, nil
}

// Block lists one client for BlocklistDuration. If it is listed already, Ceph
// keeps the old expiry and still reports the new one: read the list back.
func (l *Link) Block(address entity.Address) error {
	// Ceph refuses an expiry that is not written as a float.
	return l.changeBlocklist("add", address, json.Number(fmt.Sprintf("%.1f", BlocklistDuration.Seconds())))
}

// Unblock takes a client off the blocklist.
func (l *Link) Unblock(address entity.Address) error { return l.changeBlocklist("rm", address, "") }

func (l *Link) changeBlocklist(operation string, address entity.Address, expire json.Number) error {
	if err := address.CheckSingle(); err != nil {
		return volume.ErrInvalid.Errorf("%w", err)
	}
	change := command{Prefix: "osd blocklist", Operation: operation, Address: string(address), Expire: expire}
	_, err := l.command(change)
	return l.needsCap(err)
}

func (l *Link) needsCap(err error) error {
	if !errors.Is(err, volume.ErrDenied) {
		return err
	}
	return volume.ErrDenied.Errorf("client.%s may not use the blocklist, so it cannot fence: "+
		"it needs the caps mon '%s'", l.login.User, MonitorCaps)
}
