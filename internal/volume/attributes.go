package volume

import (
	"maps"
	"slices"
)

// DescribesCephFS reports whether a PV's attributes are those of a CephFS volume. A static one need not have fsName.
func DescribesCephFS(attributes map[string]string) bool {
	return NamesFilesystem(attributes) || Clean(attributes["rootPath"]) != ""
}

// AttributeWarnings says which of a PV's attributes have no effect. Unlike in a class, a misspelled name is only a
// warning: the attributes of a PV cannot be edited, so a refusal would lock its data away.
func AttributeWarnings(attributes map[string]string) Warnings {
	options := DefaultNodeOptions()
	setters := options.setters()
	// Ceph-csi copies the class's parameters and the image's location into each PV. They need no warning.
	described := slices.Collect(maps.Keys(new(Class).setters()))
	described = append(described, "imageName", "journalPool", "radosNamespace", "staticVolume")
	if DescribesCephFS(attributes) {
		setters = options.cephFSSetters()
		described = append(described, "subvolumeName", "subvolumePath", "subvolumeGroup", "rootPath", "backingSnapshot")
	}
	described = append(described, "storage.kubernetes.io/csiProvisionerIdentity")
	for _, name := range described {
		if setters[name] == nil {
			setters[name] = func(string, string) error { return nil }
		}
	}
	limits := slices.Collect(maps.Keys(new(Limits).setters()))
	for _, name := range slices.Concat(limits, nbdLimits, []string{"retainFor"}) {
		setters[name] = ignore("a PV's attributes cannot set that; use a VolumeAttributesClass")
	}
	setters["pinTo"] = ignore("a PV's attributes cannot set that; use its nodeAffinity")

	var warnings Warnings
	known := slices.Sorted(maps.Keys(setters))
	for _, name := range slices.Sorted(maps.Keys(attributes)) {
		found, err := apply(map[string]string{name: attributes[name]}, setters)
		switch meant := nearMiss(name, known); {
		case err == nil:
			warnings = append(warnings, found...)
		case setters[name] != nil: // a bad value, which NodeOptions.With refuses
		case meant != "":
			warnings.add(name, ignoredBecause("did you mean "+meant+"?"))
		default:
			warnings.add(name, ignoredBecause(noSuchParameter))
		}
	}
	return warnings[:min(len(warnings), maxWarnings)]
}
