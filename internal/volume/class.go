package volume

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"
	"strings"
	"time"
)

// Exclusivity says whether the one writer of a ReadWriteOnce volume is a node or a pod.
type Exclusivity string

// The values of the exclusivity parameter.
const (
	PerNode Exclusivity = "node"
	PerPod  Exclusivity = "pod"
)

// The RBD image features that a class may name.
const (
	Layering      = "layering"
	DeepFlatten   = "deep-flatten"
	ExclusiveLock = "exclusive-lock"
	ObjectMap     = "object-map"
	FastDiff      = "fast-diff"
)

// DefaultObjectSize is RBD's.
const DefaultObjectSize = 4 * MiB

var allFeatures = []string{DeepFlatten, ExclusiveLock, FastDiff, Layering, ObjectMap}

// Class is the checked parameters of a StorageClass.
type Class struct {
	ClusterID        string
	Pool             string
	DataPool         string
	ConstrainedPools []Placement
	PinTo            string
	// PoolPrefix and the value of the domain PinTo name the pool, where each node or zone has its own.
	PoolPrefix string
	NamePrefix string
	Features   []string
	Striping   Striping
	RetainFor  time.Duration
	Node       NodeOptions
	Limits     Limits
	Claim      Claim
	Encryption Encryption
	// Filesystem is that of the old parameter fsType, which the provisioner also puts into each capability.
	Filesystem string
	Warnings   Warnings

	// Backing is RBD unless FSName is set. Pool is then the data pool, and may be empty.
	Backing Backing
	FSName  string
	// BackingSnapshot is nil unless the class says whether a read-only restore shows the snapshot itself.
	BackingSnapshot *bool
}

// Striping is how an image is cut into objects. Zero means Ceph's default.
type Striping struct {
	ObjectSize uint64 `json:"objectSize,omitempty"`
	Unit       uint64 `json:"unit,omitempty"`
	Count      uint64 `json:"count,omitempty"`
}

// Claim names the PVC and the PV of a volume. It is empty unless the provisioner passes them.
type Claim struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	PV        string `json:"pv,omitempty"`
}

// ParseClass checks the parameters of a StorageClass.
func ParseClass(parameters map[string]string) (Class, error) {
	class := Class{Features: allFeatures, Node: DefaultNodeOptions(), Claim: Claim{
		Namespace: parameters[sidecarPrefix+"pvc/namespace"],
		Name:      parameters[sidecarPrefix+"pvc/name"],
		PV:        parameters[sidecarPrefix+"pv/name"],
	}}
	setters := class.setters()
	if NamesFilesystem(parameters) {
		class.Backing, setters = CephFS, class.cephFSSetters()
	}
	warnings, err := apply(parameters, setters)
	if err != nil {
		return Class{}, err
	}
	class.Warnings = warnings
	if err := class.checkPools(); err != nil {
		return Class{}, err
	}
	err = class.Striping.check()
	if class.Encryption.Format != "" {
		err = cmp.Or(err, class.Striping.checkForLUKS())
	}
	return class, err
}

func (c Class) checkPools() error {
	namesPools := c.Pool != "" || len(c.ConstrainedPools) > 0
	switch {
	case c.PoolPrefix != "" && (namesPools || c.PinTo == ""):
		return ErrInvalid.Errorf("poolPrefix needs pinTo, and takes the place of pool and topologyConstrainedPools")
	case c.PoolPrefix == "" && !namesPools && c.Backing == RBD:
		return ErrInvalid.Errorf(
			"parameter pool is required, unless topologyConstrainedPools or fsName is set, or poolPrefix")
	}
	return nil
}

// NamesFilesystem reports whether the parameters of a class, or the attributes of a PV, are for CephFS.
func NamesFilesystem(parameters map[string]string) bool { return Clean(parameters["fsName"]) != "" }

func (c *Class) setters() map[string]setter {
	setters := c.Node.setters()
	maps.Copy(setters, c.Limits.setters())
	setters["clusterID"] = word(&c.ClusterID)
	setters["pool"] = word(&c.Pool)
	setters["poolPrefix"] = word(&c.PoolPrefix)
	setters["dataPool"] = word(&c.DataPool)
	setters["volumeNamePrefix"] = word(&c.NamePrefix)
	setters["imageFormat"] = checkImageFormat
	setters["imageFeatures"] = c.setFeatures
	setters["objectSize"] = number(&c.Striping.ObjectSize, 4096, 32*MiB)
	setters["stripeUnit"] = number(&c.Striping.Unit, 512, 32*MiB)
	setters["stripeCount"] = number(&c.Striping.Count, 1, 1024)
	setters["retainFor"] = retention(&c.RetainFor)
	setters["pinTo"] = func(name, value string) error { return word(&c.PinTo)(name, Domain(value)) }
	setters["topologyConstrainedPools"] = func(name, value string) (err error) {
		c.ConstrainedPools, err = parseConstrainedPools(name, value)
		return err
	}
	setters["fsType"] = func(_, value string) error {
		c.Filesystem = strings.ToLower(value)
		return nil
	}
	setters[sidecarPrefix+"fstype"] = setters["fsType"] // never called, but a misspelling of it is refused
	maps.Copy(setters, nbdLimitSetters())
	setters["fsName"] = word(&c.FSName)
	setters["thickProvision"] = onlyFalse("Palisade's images take space only as they are written")
	maps.Copy(setters, c.encryptionSetters())
	return setters
}

func checkImageFormat(_, value string) error {
	if value != "2" {
		return ignoredBecause("every image has format 2")
	}
	return nil
}

// Allows refuses a way of using a new volume that the class contradicts.
func (c Class) Allows(access Access) error {
	if c.Backing != RBD {
		return access.CheckForCephFS()
	}
	if err := access.CheckForImage(); err != nil {
		return err
	}
	if asked := cmp.Or(access.Filesystem, Ext4); !access.Block && c.Filesystem != "" && c.Filesystem != asked {
		return ErrInvalid.Errorf("fsType is %.32q, but the volume capability's fs_type gives %s: "+
			"set both to the same filesystem", c.Filesystem, asked)
	}
	_, err := MkfsArguments(access.Filesystem, c.Node.MkfsOptions)
	return err
}

func (c *Class) setFeatures(name, value string) error {
	c.Features = SplitList(strings.ToLower(value))
	for _, feature := range c.Features {
		if feature == "journaling" {
			return notSupported(name+": journaling", "krbd cannot map it; allowed are "+strings.Join(allFeatures, ", "))
		}
		if !slices.Contains(allFeatures, feature) {
			return unknown(name+" entry", feature, allFeatures)
		}
	}
	return nil
}

// ImageFeatures returns the features of a new image: those of the class, and those that Palisade needs.
func (c Class) ImageFeatures(shared bool) []string {
	// Without deep-flatten, a clone that has snapshots could never leave its parent.
	features := []string{DeepFlatten, Layering}
	if shared {
		return features
	}
	features = append(features, ExclusiveLock)
	if slices.Contains(c.Features, ObjectMap) || slices.Contains(c.Features, FastDiff) {
		features = append(features, FastDiff, ObjectMap) // librbd ties these two together
	}
	return features
}

func retention(into *time.Duration) setter {
	return func(name, value string) error {
		duration, ok := parseDuration(value)
		if !ok {
			return ErrInvalid.Errorf("%s is %.32q: allowed are durations such as 30m, 24h or 7d, up to %dd",
				name, value, longestDays)
		}
		*into = duration
		return nil
	}
}

func (s Striping) check() error {
	objectSize := cmp.Or(s.ObjectSize, DefaultObjectSize)
	switch {
	case bits.OnesCount64(objectSize) != 1:
		return ErrInvalid.Errorf("objectSize is %d: allowed are powers of two from 4096 to %d", objectSize, 32*MiB)
	case (s.Unit == 0) != (s.Count == 0):
		return ErrInvalid.Errorf("stripeUnit and stripeCount must be set together")
	case s.Unit != 0 && objectSize%s.Unit != 0:
		return ErrInvalid.Errorf("stripeUnit is %d: allowed are powers of two up to objectSize (%d)",
			s.Unit, objectSize)
	}
	return nil
}

// SnapshotClass is the checked parameters of a VolumeSnapshotClass.
type SnapshotClass struct {
	ClusterID  string
	NamePrefix string
	Warnings   Warnings
}

// ParseSnapshotClass checks the parameters of a VolumeSnapshotClass.
func ParseSnapshotClass(parameters map[string]string) (SnapshotClass, error) {
	var class SnapshotClass
	warnings, err := apply(parameters, class.setters())
	class.Warnings = warnings
	return class, err
}

func (c *SnapshotClass) setters() map[string]setter {
	return map[string]setter{"clusterID": word(&c.ClusterID), "snapshotNamePrefix": word(&c.NamePrefix)}
}

// Allows refuses a source volume in another cluster.
func (c SnapshotClass) Allows(source ID) error {
	if c.ClusterID != "" && c.ClusterID != source.Cluster {
		return ErrInvalid.Errorf("clusterID is %q: allowed is the cluster of the source volume, %q",
			c.ClusterID, source.Cluster)
	}
	return nil
}
