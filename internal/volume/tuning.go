package volume

import (
	"cmp"
	"maps"
	"math"
	"strconv"
	"strings"
)

// Limits cap the I/O of each mapping of a volume, per second. Zero is no limit.
type Limits struct {
	ReadIOPS  uint64 `json:"readIops,omitempty"`
	WriteIOPS uint64 `json:"writeIops,omitempty"`
	ReadBPS   uint64 `json:"readBps,omitempty"`
	WriteBPS  uint64 `json:"writeBps,omitempty"`
}

// Tuning is what a VolumeAttributesClass has set. It overrides the class and a PV's attributes.
type Tuning struct {
	Exclusivity Exclusivity `json:"exclusivity,omitempty"`
	Limits      Limits      `json:"limits,omitzero"`
}

// Below these, the kernel's own I/O would wait long enough to look like a hang.
const (
	minIOPS = 10
	minBPS  = 64 << 10
)

func (l *Limits) setters() map[string]setter {
	return map[string]setter{
		"maxReadIops":  limit(&l.ReadIOPS, minIOPS, math.MaxInt32),
		"maxWriteIops": limit(&l.WriteIOPS, minIOPS, math.MaxInt32),
		"maxReadBps":   limit(&l.ReadBPS, minBPS, 1<<40),
		"maxWriteBps":  limit(&l.WriteBPS, minBPS, 1<<40),
	}
}

func limit(into *uint64, least, most uint64) setter {
	return func(name, value string) (err error) {
		*into, err = strconv.ParseUint(value, 10, 64)
		if strings.EqualFold(value, "max") || err == nil && *into == 0 {
			return nil
		}
		if err != nil || *into < least || *into > most {
			return ErrInvalid.Errorf("%s is %.32q: allowed are whole numbers from %d to %d, and max or 0 for no limit",
				name, value, least, most)
		}
		return nil
	}
}

// nbdLimits are the limits that ceph-csi sets on rbd-nbd. To ignore one would leave a volume unlimited.
var nbdLimits = []string{
	"maxIops", "baseIops", "baseReadIops", "baseWriteIops", "iopsPerGiB", "readIopsPerGiB", "writeIopsPerGiB",
	"maxBps", "baseBps", "baseReadBps", "baseWriteBps", "bpsPerGiB", "readBpsPerGiB", "writeBpsPerGiB",
	"baseReadBytesPerSecond", "baseWriteBytesPerSecond", "baseVolSizeBytes",
}

const limitNames = "maxReadIops, maxWriteIops, maxReadBps and maxWriteBps"

func nbdLimitSetters() map[string]setter {
	setters := map[string]setter{}
	for _, name := range nbdLimits {
		setters[name] = unsupported("it belongs to rbd-nbd's limits; Palisade's are " + limitNames)
	}
	return setters
}

// CheckAttributesClass checks the parameters of a VolumeAttributesClass.
func CheckAttributesClass(parameters map[string]string) (Warnings, error) {
	warnings, err := apply(parameters, new(Spec).setters())
	changes := NamesLimit(parameters) || Clean(parameters["exclusivity"]) != "" || Clean(parameters["retainFor"]) != ""
	if err != nil || len(warnings) == 0 || changes {
		return warnings, err
	}
	// CSI wants this refused, or Kubernetes would report a change that changed nothing.
	return nil, ErrInvalid.Errorf("the VolumeAttributesClass would change nothing (%s): "+
		"allowed are exclusivity, retainFor, %s", warnings[0], limitNames)
}

// Modify applies the parameters of a VolumeAttributesClass. What they do not name stays as it is.
func (s *Spec) Modify(parameters map[string]string) error {
	if _, err := CheckAttributesClass(parameters); err != nil {
		return err
	}
	if _, err := apply(parameters, s.setters()); err != nil || !s.OnCephFS() {
		return err
	}
	return checkCephFSAttributes(*s)
}

func (s *Spec) setters() map[string]setter {
	setters := map[string]setter{}
	for name := range new(Class).cephFSSetters() {
		setters[name] = fixedAtCreation
	}
	maps.Copy(setters, nbdLimitSetters())
	maps.Copy(setters, s.Tuning.Limits.setters())
	setters["exclusivity"] = exclusivity(&s.Tuning.Exclusivity)
	setters["retainFor"] = retention(&s.RetainFor)
	setters["clusterID"] = ignore("a volume's id names its cluster")
	return setters
}

func fixedAtCreation(name, _ string) error {
	return ErrInvalid.Errorf("%s is fixed when a volume is created: set it in the StorageClass", name)
}

// Exclusivity returns the rule for a mapping that was staged with those options.
func (s Spec) Exclusivity(staged NodeOptions) Exclusivity {
	return cmp.Or(s.Tuning.Exclusivity, staged.Exclusivity)
}

func exclusivity(into *Exclusivity) setter { return oneOf(into, string(PerNode), string(PerPod)) }

// NamesLimit reports whether the parameters set or lift a limit.
func NamesLimit(parameters map[string]string) bool {
	for name := range new(Limits).setters() {
		if Clean(parameters[name]) != "" {
			return true
		}
	}
	return false
}
