package state

import (
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// Filesystem opens the filesystem of a CephFS volume.
func (v *Volume) Filesystem() (*cephfs.Filesystem, error) { return cephfs.On(v.Pool) }

// CheckServing refuses a CephFS volume whose filesystem has no active MDS.
func (v *Volume) CheckServing() error {
	fs, err := v.Filesystem()
	if err != nil {
		return err
	}
	return fs.CheckServing()
}

// Barrier is that of fencing.MetadataServers.
func (v *Volume) Barrier() (clients []entity.Address, _ error) {
	sessions, err := cephfs.SessionsAfterBarrier(v.Pool)
	for _, session := range sessions {
		clients = append(clients, session.Address)
	}
	return clients, err
}

// holderSessions returns the sessions of the clients that the record had when it was last read.
// An open session stands for a watch. There is no lock, and no other client matters.
func (v *Volume) holderSessions() (users []entity.User, _ error) {
	var clients []entity.Address
	for _, holder := range v.loaded {
		if holder.Client != nil {
			clients = append(clients, holder.Client.Address)
		}
	}
	if err := v.CheckServing(); err != nil || len(clients) == 0 {
		return nil, err
	}
	sessions, err := cephfs.SessionsOf(v.Pool, clients)
	for _, session := range sessions {
		if slices.Contains(clients, session.Address) {
			users = append(users, entity.User{Address: session.Address, Name: session.Name, Watching: session.Open})
		}
	}
	return users, err
}
