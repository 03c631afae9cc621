package state

import (
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// RecordsIn returns the id of each volume that has a record in the pool, whether or not a table lists it.
func RecordsIn(pool *ceph.Pool) (ids []volume.ID, _ error) {
	tokens, err := pool.ObjectsAfter("palisade.volume.")
	for _, token := range tokens {
		ids = append(ids, volume.ID{Place: pool.Place, Image: token})
	}
	return ids, err
}
