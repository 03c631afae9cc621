package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// inspection is what Ceph and the node say about a mapping.
type inspection struct {
	rec *record.Record
	// broken says why the mapping can no longer be used, or is nil.
	broken error
}

var errRevoked = fmt.Errorf("the volume was taken from this node: %w", datapath.ErrFenced)

// inspect reads the record, and checks the node's mapping against it, if there is one.
func (o *operation) inspect(ctx context.Context) (inspection, error) {
	var address entity.Address
	var brokenHere error
	if a := o.attached; a != nil && a.isMapped() {
		address, brokenHere = a.Address, o.paths.check(a)
	}
	found, err := inCeph(ctx, o.ceph, func(v *state.Volume) (inspection, error) { return inspectClient(v, address) })
	if errors.Is(err, volume.ErrNotFound) && address != "" {
		found.broken = errRevoked
	}
	found.broken = cmp.Or(found.broken, brokenHere)
	return found, err
}

// inspectClient reads the record, and says whether the client may still use the volume. Its address may be empty.
func inspectClient(v fencing.Volume, address entity.Address) (inspection, error) {
	rec, err := v.Load()
	switch {
	case err != nil || address == "":
		return inspection{rec: rec}, err
	case !rec.Registered(address):
		return inspection{rec: rec, broken: errRevoked}, nil
	}
	// Ceph itself blocklists a lock holder whose watch has lapsed.
	status, err := v.BlocklistStatus(address)
	if status != record.Unlisted {
		return inspection{rec: rec, broken: datapath.ErrFenced}, nil
	}
	return inspection{rec: rec}, err
}
