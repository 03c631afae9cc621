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
		"maxReadIops": limit(&l.ReadIOPS, minIOPS, math.MaxInt32), "maxWriteIops": limit(&l.WriteIOPS, minIOPS, math.MaxInt32),
		"maxReadBps": limit(&l.ReadBPS, minBPS, 1<<40), "maxWriteBps": limit(&l.WriteBPS, minBPS, 1<<40),
	}
}

func limit(into *uint64, least, most uint64) setter {
	return func(name, value string) (err error) {
		if *into, err = strconv.ParseUint(value, 10, 64); strings.EqualFold(value, "max") || err == nil && *into == 0 {
			return nil
		}
		if err != nil || *into < least || *into > most {
			return ErrInvalid.Errorf("%s is %.32q: allowed are whole numbers from %d to %d, and max or 0 for no limit", name, value, least, most)
		}
		return nil
	}
}

// Modify applies the parameters of a VolumeAttributesClass. What they do not name stays as it is.
func (s *Spec) Modify(parameters map[string]string) error {
	changed := *s
	setters := map[string]setter{"exclusivity": exclusivity(&changed.Tuning.Exclusivity), "retainFor": retention(&changed.RetainFor)}
	maps.Copy(setters, changed.Tuning.Limits.setters())
	for name := range new(Class).setters() {
		if _, named := parameters[name]; named && setters[name] == nil {
			return ErrInvalid.Errorf("%s is fixed when a volume is created: set it in the StorageClass", name)
		}
	}
	if err := apply(parameters, setters); err != nil {
		return err
	}
	*s = changed
	return nil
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
