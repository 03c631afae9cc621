package rbd

import (
	"errors"

	librbd "github.com/ceph/go-ceph/rbd"
)

// scanWindow is how much of an image is looked at between two checks of the deadline, where each object must be asked.
const scanWindow = 1 << 30

// Used returns the bytes of the objects that the image has now, as "rbd du" counts them. It leaves out those of its
// parent and its snapshots. Without a valid object map it asks for every object, and so takes time by the image's size.
func (i Image) Used() (int64, error) {
	return reading(i, "measure", func(image *librbd.Image) (used int64, _ error) {
		size, sizeErr := image.GetSize()
		features, featuresErr := image.GetFeatures()
		err := errors.Join(sizeErr, featuresErr)
		window := uint64(scanWindow)
		if features&librbd.FeatureFastDiff != 0 {
			window = size
		}
		for offset := uint64(0); offset < size && err == nil; offset += window {
			if err := i.Pool.Context().Err(); err != nil {
				return 0, err
			}
			err = image.DiffIterate(librbd.DiffIterateConfig{
				Offset: offset, Length: min(window, size-offset),
				IncludeParent: librbd.ExcludeParent, WholeObject: librbd.EnableWholeObject,
				Callback: func(_, length uint64, exists int, _ any) int {
					if exists != 0 {
						used += int64(length)
					}
					return 0
				},
			})
		}
		return used, err
	})
}
