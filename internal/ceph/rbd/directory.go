package rbd

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math/bits"
	"strings"
	"syscall"

	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Directory is the images of a pool, by name.
type Directory struct{ Pool *ceph.Pool }

// In returns the directory of a pool.
func In(pool *ceph.Pool) Directory { return Directory{pool} }

// The lookups read RBD's own tables. That is ten times quicker than opening an
// image, and works on one that was left half made or half removed.

// ImageID returns the id of the image of that name, or "" if there is none.
func (d Directory) ImageID(name string) (string, error) { return directoryEntry(d.Pool, "name_"+name) }

// Name returns the name of an image, or "" if it is in the trash or gone.
func (i Image) Name() (string, error) { return directoryEntry(i.Pool, "id_"+i.ID) }

func directoryEntry(p *ceph.Pool, key string) (string, error) {
	const lengthPrefix = 4
	encoded, err := omap.Of(p, "rbd_directory").Get(key)
	if len(encoded) <= lengthPrefix {
		return "", err
	}
	return encoded[lengthPrefix:], nil
}

// ImageIDs returns the ids of all images, those in the trash too.
func (d Directory) ImageIDs() (ids []string, _ error) {
	for _, object := range []string{"rbd_directory", trashObject} {
		entries, err := omap.Of(d.Pool, object).List("id_", "", 0)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			ids = append(ids, strings.TrimPrefix(entry.Key, "id_"))
		}
	}
	return ids, nil
}

// Header says whether an image has a header, and whether it has the exclusive-lock feature.
type Header struct{ Exists, HasLock bool }

// Header reads an image's header object.
func (i Image) Header() (Header, error) {
	features, err := omap.Of(i.Pool, headerOf(i.ID)).Get("features")
	if len(features) != 8 {
		return Header{Exists: features != ""}, err
	}
	hasLock := binary.LittleEndian.Uint64([]byte(features))&librbd.FeatureExclusiveLock != 0
	return Header{Exists: true, HasLock: hasLock}, nil
}

// Create makes an empty image.
func (d Directory) Create(name string, size int64, layout volume.Layout) error {
	return d.Pool.CallInTurn("create image "+d.Pool.Name+"/"+name, func() error {
		return withOptions(layout, func(options *librbd.ImageOptions) error {
			return librbd.CreateImage(d.Pool.IO(), name, uint64(size), options)
		})
	})
}

// Clone makes an image that starts as a snapshot of the image parent in pool from.
func (d Directory) Clone(name string, layout volume.Layout, from *ceph.Pool, parent, snapshot string) error {
	err := d.Pool.CallInTurn("clone "+from.Name+"/"+parent+"@"+snapshot, func() error {
		return withOptions(layout, func(options *librbd.ImageOptions) error {
			// Format 2 needs no protected snapshot.
			if err := options.SetUint64(librbd.ImageOptionCloneFormat, 2); err != nil {
				return err
			}
			return librbd.CloneImage(from.IO(), parent, snapshot, d.Pool.IO(), name, options)
		})
	})
	return asNotFound(err) // the parent or its snapshot
}

func withOptions(layout volume.Layout, use func(*librbd.ImageOptions) error) error {
	options := librbd.NewRbdImageOptions()
	defer options.Destroy()
	errs := []error{options.SetUint64(librbd.ImageOptionFeatures, uint64(librbd.FeatureSetFromNames(layout.Features)))}
	if layout.DataPool != "" {
		errs = append(errs, options.SetString(librbd.ImageOptionDataPool, layout.DataPool))
	}
	// A clone takes from its parent each of these that is not set, and a mix of the two layouts may be invalid.
	if striping := layout.Striping; striping != (volume.Striping{}) {
		objectSize := cmp.Or(striping.ObjectSize, volume.DefaultObjectSize)
		errs = append(errs, options.SetUint64(librbd.ImageOptionOrder, uint64(bits.TrailingZeros64(objectSize))),
			options.SetUint64(librbd.ImageOptionStripeUnit, cmp.Or(striping.Unit, objectSize)),
			options.SetUint64(librbd.ImageOptionStripeCount, cmp.Or(striping.Count, 1)))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return use(options)
}

// Remove removes an image, or what an interrupted create left of one.
func (d Directory) Remove(name string) error {
	return d.Pool.Call("remove image "+d.Pool.Name+"/"+name, func() error {
		return ceph.Ignore(librbd.RemoveImage(d.Pool.IO(), name), syscall.ENOENT)
	})
}

// Init is "rbd pool init".
func (d Directory) Init() error {
	return d.Pool.Call("prepare pool "+d.Pool.Name+" for RBD", func() error {
		return librbd.PoolInit(d.Pool.IO(), false)
	})
}

// EnsureNamespace creates the pool's RADOS namespace for RBD if it is missing.
func (d Directory) EnsureNamespace() error {
	namespace := d.Pool.Place.Namespace
	if namespace == "" {
		return nil
	}
	root, err := d.Pool.Link.PoolNamed("pool", d.Pool.Name, "")
	if err != nil {
		return err
	}
	return d.Pool.Call("create RBD namespace "+d.Pool.Name+"/"+namespace, func() error {
		if exists, err := librbd.NamespaceExists(root.IO(), namespace); exists || err != nil {
			return err
		}
		return ceph.Ignore(librbd.NamespaceCreate(root.IO(), namespace), syscall.EEXIST)
	})
}

// setInHeader never makes a header for an image that is gone.
func (i Image) setInHeader(values map[string][]byte) error {
	return asNotFound(omap.Of(i.Pool, headerOf(i.ID)).PutExisting(values))
}
