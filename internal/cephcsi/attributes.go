package cephcsi

import (
	"cmp"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

// IsRBDDriver reports whether a driver has one of the usual names of ceph-csi's RBD driver.
func IsRBDDriver(name string) bool { return strings.HasSuffix(name, "rbd.csi.ceph.com") }

// Attributes are the volumeAttributes of a PV.
type Attributes map[string]string

func (a Attributes) flag(name string) (bool, error) {
	if volume.Clean(a[name]) == "" {
		return false, nil
	}
	return volume.ParseBool(name, a[name])
}

// Static is where the image of a static PV is. An empty Cluster means the home cluster.
type Static struct{ Cluster, Pool, Image string }

// Static returns the image that a static PV with that handle names, and whether the PV is static.
func (a Attributes) Static(handle string) (Static, bool, error) {
	if static, err := a.flag("staticVolume"); !static {
		return Static{}, false, err
	}
	if _, dynamic := ParseHandle(handle); dynamic {
		// DeleteVolume gets no attributes, so it would take this handle for a dynamic volume's and delete the image.
		return Static{}, true, volume.ErrInvalid.Errorf("volumeHandle %s is an id, "+
			"but a PV with staticVolume needs the name of an image", handle)
	}
	static := Static{Cluster: volume.Clean(a["clusterID"]), Pool: volume.Clean(a["pool"]), Image: handle}
	return static, true, cmp.Or(
		volume.CheckWord("the volumeHandle of a static PV", handle),
		volume.CheckWord("the pool of a static PV", static.Pool))
}

// Check refuses a PV that Palisade cannot serve as ceph-csi did.
func (a Attributes) Check(handle string) error {
	encrypted, err := a.flag("encrypted")
	switch {
	case err != nil:
		return err
	case encrypted:
		return refuseEncrypted(handle)
	case strings.HasPrefix(handle, "mig_mons-"):
		return volume.ErrRefused.Errorf("volume %.128s comes from the in-tree RBD driver, "+
			"whose handles Palisade does not read: make a static PV for its image", handle)
	}
	_, err = volume.DefaultNodeOptions().With(a)
	return err
}

// refuseEncrypted is the refusal of a volume or snapshot that ceph-csi encrypted.
func refuseEncrypted(name string) error {
	return volume.ErrRefused.Errorf("ceph-csi encrypts %.256s, and Palisade does not: "+
		"leave it with ceph-csi, or copy its data to a new claim", name)
}

// marksEncrypted reports whether an image's metadata says that ceph-csi encrypts it.
func marksEncrypted(metadata map[string]string) bool {
	const key = "rbd.csi.ceph.com/encrypted"
	return metadata[key] != "" || metadata["."+key] != ""
}
