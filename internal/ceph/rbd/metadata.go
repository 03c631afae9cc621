package rbd

import "github.com/palisade-csi/palisade/internal/ceph/omap"

// These go to the image's header and not through librbd, which would ask the lock's holder, and cannot compare.

const metadataPrefix = "metadata_"

// Metadata returns what "rbd image-meta get" would, or "".
func (i Image) Metadata(name string) (string, error) {
	return omap.Of(i.Pool, headerOf(i.ID)).Get(metadataPrefix + name)
}

// SwapMetadata sets an entry if it still holds old, and the image exists. Otherwise it returns volume.ErrConflict.
func (i Image) SwapMetadata(name, old, value string) error {
	return omap.Of(i.Pool, headerOf(i.ID)).SwapExisting(metadataPrefix+name, old, value)
}
