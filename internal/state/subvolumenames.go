package state

import (
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
)

// SubvolumeNames is the table, beside the records of a filesystem's volumes, from a CSI name to the token in its id.
// It does for CephFS what RBD's own directory does for images.
func SubvolumeNames(records *ceph.Pool) omap.Table { return omap.Of(records, "palisade.subvolumes") }
