// Package catalog finds what a CSI handle names.
package catalog

import (
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
)

// Open finds the volume that a handle names.
func Open(s *ceph.Session, handle string) (*state.Volume, error) { return state.Open(s, handle) }
