package volume

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// maxWarnings keeps a class with hundreds of parameters from flooding the log.
const maxWarnings = 16

// Warnings says, in one sentence each, which parameters have no effect and why.
// They show no value of an unknown parameter, as that could be a key.
type Warnings []string

func (w *Warnings) add(name string, reason ignored) {
	if len(*w) < maxWarnings {
		*w = append(*w, fmt.Sprintf("%.64q %s", name, reason))
	}
}

// ignored is what a setter returns for a value that ceph-csi ignores too. It becomes a warning, not a refusal.
type ignored string

func (i ignored) Error() string { return string(i) }

func ignoredBecause(reason string) ignored { return ignored("is ignored: " + reason) }

const (
	noSuchParameter = "Palisade has no such parameter"
	misplacedField  = "it is a field of a StorageClass, so move it out of parameters"
	nbdLogs         = "it is for the logs of rbd-nbd, which Palisade does not use"
	poolSetting     = `it is a setting of the pool, for Rook's CephBlockPool or "ceph osd pool set"`
)

// ignoredNames are names that real classes often have, with what their authors need to know.
var ignoredNames = map[string]string{
	"allowVolumeExpansion": misplacedField,
	"mountOptions":         misplacedField,
	"reclaimPolicy":        misplacedField,
	"volumeBindingMode":    misplacedField,
	"cephLogDir":           nbdLogs,
	"cephLogStrategy":      nbdLogs,
	"compression_mode":     poolSetting,
	"compressionMode":      poolSetting,
	"monitors":             "the monitors come from the cluster file",
	"radosNamespace":       "the namespace comes from the cluster file's entry for clusterID",
}

// judgeUnknown refuses an unknown parameter that is a misspelling or asks for encryption, and ignores any other.
func judgeUnknown(name, value string, setters map[string]setter) error {
	if reason, common := ignoredNames[name]; common {
		return ignoredBecause(reason)
	}
	known := slices.Sorted(maps.Keys(setters))
	if nearMiss(name, known) != "" {
		return unknown("parameter", name, known)
	}
	if setters["encrypted"] != nil && strings.Contains(strings.ToLower(name), "encrypt") {
		if on, err := ParseBool(name, value); on || err != nil {
			return ErrInvalid.Errorf(`%.64q is not supported: a class asks for encryption with encrypted: "true"`, name)
		}
	}
	return ignoredBecause(noSuchParameter)
}

func ignore(reason string) setter {
	return func(string, string) error { return ignoredBecause(reason) }
}
