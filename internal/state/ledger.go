package state

import (
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Note writes a client to the ledger. The first entry for an address stands.
func (v *Volume) Note(target record.Target, volumeName string) error {
	entry := Fence{Target: target, Cluster: v.ID.Cluster, Volume: volumeName, Time: time.Now().UTC()}
	if v.ID.Image != "" {
		entry.VolumeID = v.ID.String()
	}
	_, err := Ledger.Replace(v.Session, Row[Fence]{Key: ClientKey(v.ID.Cluster, target.Address)}, entry)
	return volume.IgnoreConflict(err)
}

// BlocklistStatus reads what the blocklist says about a client.
func (v *Volume) BlocklistStatus(address entity.Address) (record.BlocklistStatus, error) {
	blocklist, err := v.Pool.Link.Blocklist()
	return record.StatusIn(blocklist, address, time.Now()), err
}

// HostEntry returns the blocklist entry that covers every client of a host, or "".
func (v *Volume) HostEntry(host string) (string, error) { return v.Pool.Link.HostEntry(host) }

// Block adds a client to the blocklist.
func (v *Volume) Block(address entity.Address) error { return v.Pool.Link.Block(address) }

// Unblock takes a client off the blocklist.
func (v *Volume) Unblock(address entity.Address) error { return v.Pool.Link.Unblock(address) }

// AwaitLatestMap waits for the OSD map that has the blocklist as it is now.
func (v *Volume) AwaitLatestMap() error { return v.Pool.Link.AwaitLatestMap() }
