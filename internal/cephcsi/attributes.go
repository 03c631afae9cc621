package cephcsi

import (
	"cmp"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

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

// Static is what a static PV names: the image Handle in Pool or, if Path is set, that folder of Filesystem.
// An empty Cluster means the home cluster, and an empty Filesystem its default one.
type Static struct{ Cluster, Pool, Handle, Filesystem, Path string }

// Static returns what a static PV with that handle names, and whether the PV is static.
func (a Attributes) Static(handle string) (Static, bool, error) {
	if static, err := a.flag("staticVolume"); !static {
		return Static{}, false, err
	}
	if volume.DescribesCephFS(a) {
		static, err := a.staticFolder(handle)
		return static, true, err
	}
	if _, dynamic := ParseHandle(handle); dynamic {
		// DeleteVolume gets no attributes, so it would take this handle for a dynamic volume's and delete the image.
		return Static{}, true, volume.ErrInvalid.Errorf("volumeHandle %s is an id, "+
			"but a PV with staticVolume needs the name of an image", handle)
	}
	static := Static{Cluster: volume.Clean(a["clusterID"]), Pool: volume.Clean(a["pool"]), Handle: handle}
	return static, true, cmp.Or(
		volume.CheckWord("the volumeHandle of a static PV", handle),
		volume.CheckWord("the pool of a static PV", static.Pool))
}

func (a Attributes) staticFolder(handle string) (Static, error) {
	static := Static{
		Cluster: volume.Clean(a["clusterID"]), Filesystem: volume.Clean(a["fsName"]), Handle: handle,
		Path: volume.Clean(a["rootPath"]),
	}
	// A path with .. is not cleaned but refused: it may lead through a symbolic link.
	if static.Path != "" && !slices.Contains(strings.Split(static.Path, "/"), "..") {
		static.Path = path.Clean(static.Path)
	}
	_, dynamic := ParseHandle(handle)
	_, notOwn := volume.ParseID(handle)
	switch {
	case dynamic || notOwn == nil:
		return static, volume.ErrInvalid.Errorf("volumeHandle %s is a volume's id, so deleting this static PV would "+
			"delete that volume: give the PV any other handle", handle)
	case !isStaticHandle(handle):
		return static, volume.ErrInvalid.Errorf("the volumeHandle of a static PV is %.64q: "+
			"allowed are 1 to %d bytes of printable text", handle, maxStaticHandle)
	case a["backingSnapshotID"] != "":
		return static, volume.ErrInvalid.Errorf("backingSnapshotID is not supported in a static PV: " +
			"restore that snapshot to a new claim")
	}
	return static, volume.CheckCephFSPath("rootPath", static.Path)
}

const maxStaticHandle = 253

func isStaticHandle(handle string) bool {
	unprintable := strings.ContainsFunc(handle, func(r rune) bool { return !unicode.IsPrint(r) })
	return handle != "" && len(handle) <= maxStaticHandle && utf8.ValidString(handle) && !unprintable
}

// CheckOwn refuses a static PV on CephFS that has an id of Palisade's for its handle.
func (a Attributes) CheckOwn(handle string) error {
	if a["rootPath"] == "" {
		return nil
	}
	_, _, err := a.Static(handle)
	return err
}

// Check refuses a PV that Palisade cannot serve as ceph-csi did.
func (a Attributes) Check(handle string) error {
	encrypted, err := a.flag("encrypted")
	switch {
	case err != nil:
		return err
	case encrypted && (volume.DescribesCephFS(a) || strings.EqualFold(volume.Clean(a["encryptionType"]), "file")):
		return refuseFscrypt(handle)
	case strings.HasPrefix(handle, "mig_mons-"):
		return volume.ErrRefused.Errorf("volume %.128s comes from the in-tree RBD driver, "+
			"whose handles Palisade does not read: make a static PV for its image", handle)
	}
	_, err = volume.DefaultNodeOptions().With(a)
	return err
}
