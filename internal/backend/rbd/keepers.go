package rbd

import (
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Keeper is a reason why a deleted volume or snapshot is still in Ceph.
type Keeper struct {
	Kind KeeperKind `json:"kind"`
	// Name is a snapshot's, or a clone's as pool/image.
	Name string `json:"name"`
}

// KeeperKind says what a Keeper is.
type KeeperKind string

// The kinds of Keeper.
const (
	ForeignSnapshot   KeeperKind = "ForeignSnapshot"
	ProtectedSnapshot KeeperKind = "ProtectedSnapshot"
	Clone             KeeperKind = "Clone"
	FormerClone       KeeperKind = "FormerClone"
)

func (k Keeper) String() string {
	switch k.Kind {
	case ForeignSnapshot:
		return fmt.Sprintf("snapshot %s, which Palisade did not make", k.Name)
	case ProtectedSnapshot:
		return fmt.Sprintf("snapshot %s, which somebody has protected", k.Name)
	case FormerClone:
		return fmt.Sprintf("the mappings of its flattened clone %s", k.Name)
	default:
		return "its clone " + k.Name
	}
}

// Keepers returns what keeps a deleted volume's image, or any volume's deleted snapshots, from being removed.
func Keepers(v *state.Volume, rec *record.Record) (keepers []Keeper, _ error) {
	if rec.Phase != record.Ready {
		var err error
		if keepers, err = foreignKeepers(v, rec); err != nil {
			return nil, unlessImageGone(v, err)
		}
	}
	deleted := slices.DeleteFunc(slices.Clone(rec.Snapshots), func(s volume.Snapshot) bool {
		return s.State != volume.SnapshotDeleted
	})
	if len(deleted) == 0 {
		return keepers, nil
	}
	allClones, err := v.Image().Snapshots().AllClones()
	if err != nil {
		return keepers, unlessImageGone(v, err)
	}
	formers, err := v.FormerClones()
	for _, snapshot := range deleted {
		clones := allClones[snapshot.RBDName]
		if clones.Protected {
			keepers = append(keepers, Keeper{Kind: ProtectedSnapshot, Name: snapshot.RBDName})
		}
		for _, id := range clones.Images {
			keepers = append(keepers, Keeper{Kind: Clone, Name: nameOf(v, id)})
		}
		for _, former := range formers {
			if former.Token == snapshot.Token && !slices.Contains(clones.Images, former.Clone) {
				keepers = append(keepers, Keeper{Kind: FormerClone, Name: nameOf(v, former.Clone)})
			}
		}
	}
	return keepers, err
}

// foreignKeepers returns the image's snapshots that its record does not list. Palisade removes none of them.
// A snapshot in RBD's own trash is removed with its last clone, so its clones are returned in its place.
func foreignKeepers(v *state.Volume, rec *record.Record) (keepers []Keeper, _ error) {
	snapshots, err := v.Image().Snapshots().List()
	for _, each := range snapshots {
		recorded := slices.ContainsFunc(rec.Snapshots, func(s volume.Snapshot) bool { return s.RBDName == each.Name })
		switch {
		case each.Mirroring || recorded:
		case each.Trashed:
			clones, err := v.Image().Snapshots().Clones(each.Name)
			if err != nil {
				return nil, err
			}
			for _, id := range clones.Images {
				keepers = append(keepers, Keeper{Kind: Clone, Name: nameOf(v, id)})
			}
		default:
			keepers = append(keepers, Keeper{Kind: ForeignSnapshot, Name: each.Name})
		}
	}
	return keepers, err
}

// nameOf returns the id itself for an image that has no record, or whose record cannot be read.
func nameOf(beside *state.Volume, id volume.ID) string {
	if _, rec, _ := state.Lookup(beside.Session, id); rec != nil {
		return rec.Spec.ImagePath()
	}
	return id.String()
}
