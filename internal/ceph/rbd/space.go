package rbd

import (
	"encoding/binary"

	"github.com/palisade-csi/palisade/internal/ceph/omap"
)

// CheckSpace gives ErrExhausted if the image's pool or data pool is full. A mapping's writes then wait, with no error.
func (i Image) CheckSpace() error {
	full, err := i.Pool.Link.FullPools()
	if err != nil || len(full) == 0 {
		return err
	}
	dataPool, err := i.dataPool()
	if err != nil {
		return err
	}
	return i.Pool.Link.CheckSpace(i.Pool.Name, dataPool)
}

// dataPool returns the name of the pool that has the image's data.
func (i Image) dataPool() (string, error) {
	encoded, err := omap.Of(i.Pool, headerOf(i.ID)).Get("data_pool_id")
	if err != nil || len(encoded) != 8 {
		return i.Pool.Name, err
	}
	place := i.Pool.Place
	place.Pool = int64(binary.LittleEndian.Uint64([]byte(encoded)))
	pool, err := i.Pool.Link.Pool(place)
	if err != nil {
		return "", err
	}
	return pool.Name, nil
}
