package rbd

import (
	"cmp"
	"slices"

	librbd "github.com/ceph/go-ceph/rbd"
)

// Extent is a range of an image, in bytes.
type Extent struct{ Offset, Length int64 }

func (e Extent) end() int64 { return e.Offset + e.Length }

// Changes returns, in order and apart, the parts of a window in which the snapshot target may differ
// from the earlier snapshot base. With no base they are the parts that hold data, a parent's too.
func (s Snapshots) Changes(base, target string, window Extent) ([]Extent, error) {
	compare := func(image *librbd.Image) (extents []Extent, err error) {
		if err := image.SetSnapshot(target); err != nil {
			return nil, err
		}
		// Not by whole objects: that goes by the object map, which a fenced writer may leave wrong.
		err = image.DiffIterate(librbd.DiffIterateConfig{
			SnapName: base, Offset: uint64(window.Offset), Length: uint64(window.Length),
			IncludeParent: librbd.IncludeParent, WholeObject: librbd.DisableWholeObject,
			Callback: func(offset, length uint64, exists int, _ any) int {
				if exists != 0 || base != "" { // a discard is a change too
					extents = append(extents, Extent{Offset: int64(offset), Length: int64(length)})
				}
				return 0
			},
		})
		return extents, err
	}
	extents, err := reading(Image(s), "compare the snapshots of", compare)
	return merge(extents, window), err
}

// merge sorts extents, cuts them to the window, and joins those that touch.
func merge(extents []Extent, window Extent) (merged []Extent) {
	slices.SortFunc(extents, func(a, b Extent) int { return cmp.Compare(a.Offset, b.Offset) })
	for _, extent := range extents {
		start, end := max(extent.Offset, window.Offset), min(extent.end(), window.end())
		switch last := len(merged) - 1; {
		case start >= end:
		case last >= 0 && start <= merged[last].end():
			merged[last].Length = max(merged[last].end(), end) - merged[last].Offset
		default:
			merged = append(merged, Extent{Offset: start, Length: end - start})
		}
	}
	return merged
}
