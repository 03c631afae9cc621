package volume

import "strings"

const (
	groupIDVersion = "g1"
	// MaxGroupSize bounds the volumes in a group snapshot, all of which wait for the slowest.
	MaxGroupSize = 64
)

// GroupID locates a group snapshot.
type GroupID struct {
	// Key is the digest of its CSI name, and Token tells it from others that have had that name.
	Key, Token string
}

func (id GroupID) String() string { return groupIDVersion + ":" + id.Key + ":" + id.Token }

// ParseGroupID reads a group snapshot id, as ParseID reads a volume id.
func ParseGroupID(text string) (GroupID, error) {
	parts := strings.SplitN(text, ":", 3)
	if len(parts) != 3 || parts[0] != groupIDVersion ||
		!hexPattern.MatchString(parts[1]) || !hexPattern.MatchString(parts[2]) {
		return GroupID{}, ErrNotFound.Errorf(
			"group snapshot %.128q does not exist: that is not a Palisade group snapshot id", text)
	}
	return GroupID{Key: parts[1], Token: parts[2]}, nil
}

// ParseGroupClass checks the parameters of a VolumeGroupSnapshotClass.
func ParseGroupClass(parameters map[string]string) (SnapshotClass, error) {
	var class SnapshotClass
	var checkedOnly string
	setters := class.setters()
	// Ceph-csi places its RBD group with these. Palisade makes no such group, so it only checks them.
	setters["pool"], setters["volumeGroupNamePrefix"] = word(&checkedOnly), word(&checkedOnly)
	warnings, err := apply(parameters, setters)
	class.Warnings = warnings
	return class, err
}
