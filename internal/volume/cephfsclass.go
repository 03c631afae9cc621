package volume

import (
	"maps"
	"slices"
	"strings"
)

const (
	noFscrypt = "Palisade does not encrypt CephFS volumes, as ceph-fuse cannot read fscrypt; use encrypted OSDs"
	noLimits  = "CephFS has no I/O limits, and a mount has no block device to set them on"
)

// cephFSSetters are the parameters of a class with fsName. They are ceph-csi's, where pool is the data pool.
func (c *Class) cephFSSetters() map[string]setter {
	setters, ofBlock := c.Node.cephFSSetters(), c.setters()
	for name, set := range ofBlock {
		switch name {
		case "clusterID", "fsName", "pool", "volumeNamePrefix", "retainFor", "pinTo", "topologyConstrainedPools",
			"encryptionType", "encryptionKMSID":
			setters[name] = set
		default:
			if setters[name] == nil {
				setters[name] = ignore("it is for RBD, and the class has fsName")
			}
		}
	}
	for _, name := range slices.Concat(slices.Collect(maps.Keys(c.Limits.setters())), nbdLimits) {
		setters[name] = unsupported(noLimits)
	}
	setters["encrypted"] = onlyFalse(noFscrypt)
	setters["dataPool"] = unsupported("in a class with fsName, pool names the data pool")
	setters["backingSnapshot"] = func(name, value string) error {
		on, err := ParseBool(name, value)
		c.BackingSnapshot = &on
		return err
	}
	return setters
}

// OnSharedFilesystem returns what a block class stands for when that filesystem serves one of its claims.
// Its pools and all that is about images stay behind.
func (c Class) OnSharedFilesystem(name string) (Class, error) {
	shared := Class{
		ClusterID: c.ClusterID, FSName: name, Backing: SharedFilesystem, PinTo: c.PinTo, NamePrefix: c.NamePrefix,
		RetainFor: c.RetainFor, Claim: c.Claim, Warnings: c.Warnings,
		Node: NodeOptions{
			Exclusivity: c.Node.Exclusivity, Mounter: c.Node.Mounter, TryOtherMounters: c.Node.TryOtherMounters,
		},
	}
	if mode, chosen := c.Node.MapOption("ms_mode"); chosen { // or a class that encrypts its traffic would stop
		shared.Node.KernelMountOptions = []string{"ms_mode=" + mode}
	}
	if c.PoolPrefix != "" {
		return shared, ErrInvalid.Errorf("the class keeps each volume in a pool of its own node or zone (poolPrefix), " +
			"and this claim needs CephFS: use another class")
	}
	if c.Encryption.Format != "" {
		return shared, ErrInvalid.Errorf("the class is encrypted, and this claim needs CephFS: %s", noFscrypt)
	}
	if c.Limits != (Limits{}) {
		return shared, ErrInvalid.Errorf("the class has I/O limits, and this claim needs CephFS: %s", noLimits)
	}
	return shared, nil
}

// checkCephFSAttributes refuses a VolumeAttributesClass that sets a limit. One that only lifts limits passes.
func checkCephFSAttributes(spec Spec) error {
	if spec.Tuning.Limits != (Limits{}) {
		return ErrInvalid.Errorf("volume %s cannot have %s: %s", spec, limitNames, noLimits)
	}
	return nil
}

func (o *NodeOptions) cephFSSetters() map[string]setter {
	return map[string]setter{
		"exclusivity":      exclusivity(&o.Exclusivity),
		"tryOtherMounters": o.setTryOtherMounters,
		"mounter":          o.setCephFSMounter,
		"kernelMountOptions": func(name, value string) (err error) {
			o.KernelMountOptions, err = parseClientOptions(name, value, kernelClientOptions)
			return err
		},
		"fuseMountOptions": func(name, value string) (err error) {
			o.FuseMountOptions, err = parseClientOptions(name, value, fuseClientOptions)
			return err
		},
	}
}

// setCephFSMounter stores the kernel's client as KRBD, which is the kernel's data path for images.
func (o *NodeOptions) setCephFSMounter(name, value string) error {
	switch strings.ToLower(value) {
	case "kernel":
		o.Mounter = KRBD
	case "fuse", "ceph-fuse":
		o.Mounter = FUSE
	case "auto":
		o.Mounter = AutoMounter
	default:
		return ErrInvalid.Errorf("%s is %.32q: allowed for CephFS are auto, kernel and fuse", name, value)
	}
	return nil
}

// CephFSName is what the data path is called for a CephFS volume.
func (m Mounter) CephFSName() string {
	if m == KRBD {
		return "kernel"
	}
	return string(m)
}
