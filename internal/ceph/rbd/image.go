// Package rbd wraps librbd, with a way around each of its known traps.
package rbd

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Image is one image of a pool, which need not exist. Each method opens it anew.
type Image struct {
	Pool *ceph.Pool
	ID   string
}

// Snapshots returns the calls on the image's snapshots.
func (i Image) Snapshots() Snapshots { return Snapshots(i) }

// Clients returns the calls on the image's watchers and lock.
func (i Image) Clients() Clients { return Clients(i) }

// Trash returns the calls on the image's entry in the trash.
func (i Image) Trash() TrashEntry { return TrashEntry(i) }

// Info is what an image looks like now.
type Info struct {
	Size     int64
	Features []string
	// Parent is set for a clone that has not been flattened.
	Parent *Parent
}

// Parent is the snapshot that a clone reads through to.
type Parent struct {
	Image    volume.ID
	Snapshot string
}

// call runs one call on the image. ENOENT means that the volume does not exist only if the image's header is gone:
// librbd also says it for a missing snapshot, parent or data pool.
func (i Image) call(verb string, call func() error) error {
	return i.explain(i.Pool.Call(verb+" image "+i.ID+" in pool "+i.Pool.Name, call))
}

func (i Image) explain(err error) error {
	if errors.Is(err, syscall.EROFS) {
		return volume.ErrRefused.Errorf("%w: its holder will not lend the lock, as with mapOptions: exclusive; "+
			"stop its pod first", err)
	}
	if !errors.Is(err, syscall.ENOENT) {
		return err
	}
	header, headerErr := i.Header()
	switch {
	case headerErr != nil:
		return headerErr
	case header.Exists:
		return missingPart(err)
	}
	return asNotFound(err)
}

// missingPart explains the ENOENT of an image whose header exists.
func missingPart(err error) error {
	return fmt.Errorf(`%w: the image exists, so its parent, its data pool or a snapshot is missing: see "rbd info"`, err)
}

// asNotFound is for a call whose ENOENT can only mean that what the caller named is gone.
func asNotFound(err error) error {
	if errors.Is(err, syscall.ENOENT) {
		return volume.ErrNotFound.Errorf("%w", err)
	}
	return err
}

// reading opens an image read-only, which neither watches nor locks it.
func reading[T any](i Image, verb string, use func(*librbd.Image) (T, error)) (value T, err error) {
	err = i.call(verb, func() error {
		image, err := librbd.OpenImageByIdReadOnly(i.Pool.IO(), i.ID, librbd.NoSnapshot)
		if err != nil {
			return err
		}
		defer func() { _ = image.Close() }() // once only: a second Close is a use after free
		value, err = use(image)
		return err
	})
	return value, err
}

// changing opens an image for a change. Librbd asks the lock's holder to make it, or borrows the lock.
func (i Image) changing(verb string, change func(*librbd.Image) error) error {
	return i.call(verb, func() error {
		image, err := librbd.OpenImageById(i.Pool.IO(), i.ID, librbd.NoSnapshot)
		if err != nil {
			return err
		}
		err = change(image)
		i.Pool.Link.NoteClose(image.Close())
		return err
	})
}

// Info reads an image's header.
func (i Image) Info() (Info, error) {
	return reading(i, "read", func(image *librbd.Image) (Info, error) {
		size, sizeErr := image.GetSize()
		features, featuresErr := image.GetFeatures()
		set := librbd.FeatureSet(features)
		info := Info{Size: int64(size), Features: slices.Sorted(slices.Values(set.Names()))}
		parent, parentErr := image.GetParent()
		if parentErr == nil {
			place := volume.Place{
				Cluster: i.Pool.Place.Cluster, Pool: int64(parent.Image.PoolID), Namespace: parent.Image.PoolNamespace,
			}
			parentID := volume.ID{Place: place, Image: parent.Image.ImageID}
			info.Parent = &Parent{Image: parentID, Snapshot: parent.Snap.SnapName}
		}
		return info, errors.Join(sizeErr, featuresErr, ceph.Ignore(parentErr, syscall.ENOENT))
	})
}

// HasData reports whether anything was ever written to the image itself, leaving its parent aside.
func (i Image) HasData() (bool, error) { return i.HasDataAfter(0) }

// HasDataAfter is HasData for the objects from an offset on.
func (i Image) HasDataAfter(offset int64) (bool, error) {
	return reading(i, "scan", func(image *librbd.Image) (found bool, err error) {
		size, err := image.GetSize()
		if err != nil || size <= uint64(offset) {
			return false, err
		}
		err = image.DiffIterate(librbd.DiffIterateConfig{
			Offset: uint64(offset), Length: size - uint64(offset),
			IncludeParent: librbd.ExcludeParent, WholeObject: librbd.EnableWholeObject,
			Callback: func(_, _ uint64, exists int, _ any) int {
				found = found || exists != 0
				if found {
					return -int(syscall.ECANCELED)
				}
				return 0
			},
		})
		return found, ceph.Ignore(err, syscall.ECANCELED)
	})
}

// Grow makes the image at least that big and returns its size. It never shrinks one, however late it runs.
func (i Image) Grow(size int64) (now int64, err error) {
	err = i.changing("grow", func(image *librbd.Image) error {
		current, err := image.GetSize()
		now = max(int64(current), size)
		if err != nil || int64(current) >= size {
			return err
		}
		return resize(image, size)
	})
	if !errors.Is(err, syscall.EINVAL) {
		return now, err
	}
	// Librbd gives this one answer to a size that another client has just passed, and to one that is too large.
	image, readErr := i.Info()
	if readErr != nil || image.Size >= size {
		return image.Size, readErr
	}
	return 0, volume.ErrOutOfRange.Errorf("%w: %d bytes would span more than the 256 million objects that an image "+
		"with an object map can have: clone it into a class with a larger objectSize", err, size)
}

// GrowBehind is Grow for the part of an image that follows a LUKS header, which may be of no size.
//
// The holder of the image's lock does the work. If that is a librbd from Ceph 18 on that decrypts the image, it adds
// the header to the size that it is asked for. So the first request leaves the header out, and any other holder refuses
// it or leaves the image short.
func (i Image) GrowBehind(header, size int64) (int64, error) {
	if header == 0 {
		return i.Grow(size)
	}
	err := i.changing("grow", func(image *librbd.Image) error { return ceph.Ignore(resize(image, size), syscall.EINVAL) })
	if err == nil {
		_, err = i.Grow(header + size)
	}
	if err != nil {
		return 0, err
	}
	image, err := i.Info()
	return image.Size - header, err
}

// resize never shrinks.
func resize(image *librbd.Image, size int64) error {
	return image.Resize2(uint64(size), false, func(uint64, uint64, any) int { return 0 }, nil)
}

// EnableLock turns on the exclusive-lock feature.
func (i Image) EnableLock() error {
	return i.changing("enable exclusive-lock on", func(image *librbd.Image) error {
		return image.UpdateFeatures(librbd.FeatureExclusiveLock, true)
	})
}

// Traits are what somebody else may have done to an image.
type Traits struct {
	Metadata map[string]string
	Mirrored bool
}

// Traits reads an image's metadata and mirroring state.
func (i Image) Traits() (Traits, error) {
	return reading(i, "read the metadata of", func(image *librbd.Image) (Traits, error) {
		metadata, metadataErr := image.ListMetadata()
		mirror, mirrorErr := image.GetMirrorImageInfo()
		mirrored := mirrorErr == nil && mirror.State != librbd.MirrorImageDisabled
		return Traits{Metadata: metadata, Mirrored: mirrored}, errors.Join(metadataErr, mirrorErr)
	})
}

// DisableLock turns off the exclusive-lock feature, with the two that need it.
func (i Image) DisableLock() error {
	return i.changing("disable exclusive-lock on", func(image *librbd.Image) error {
		features, err := image.GetFeatures()
		features &= librbd.FeatureExclusiveLock | librbd.FeatureObjectMap | librbd.FeatureFastDiff
		if err != nil || features == 0 {
			return err
		}
		return image.UpdateFeatures(features, false)
	})
}
