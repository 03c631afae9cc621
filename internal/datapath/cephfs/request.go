package cephfs

import (
	"cmp"
	"log/slog"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Request says what to mount. Of the options in its datapath.Request, MapOptions has only ms_mode.
type Request struct {
	datapath.Request
	Filesystem, Path string
	Client           volume.ClientOptions
}

// NewRequest gathers what Ceph says about a volume's mount. It refuses at once where a client would wait for ever.
func NewRequest(v *state.Volume, options volume.NodeOptions, flags []string, readOnly bool) (Request, error) {
	rec, err := v.Load()
	if err != nil {
		return Request{}, err
	}
	fs, err := v.Filesystem()
	if err != nil {
		return Request{}, err
	}
	link, subvolume := v.Pool.Link, rec.Spec.Subvolume
	request := Request{
		Request:    datapath.Request{Login: link.Login(), Volume: v.ID, ReadOnly: readOnly, Options: options},
		Filesystem: fs.Name, Path: subvolume.Path,
	}
	// These go into option strings, and a stored one may have been edited.
	err = cmp.Or(fs.CheckServing(),
		volume.CheckWord("fsName", fs.Name), volume.CheckCephFSPath("the path", request.Path))
	if err == nil && !rec.Spec.Inherited() { // another's folder may be in a RADOS namespace that is all its key can use
		err = fs.CheckDataCaps(subvolume.DataPool)
	}
	if err != nil {
		return request, err
	}
	if err := request.chooseOptions(link, flags); err != nil {
		return request, err
	}
	if request.Monitors, err = link.Monitors(); err != nil {
		return request, err
	}
	request.Msgr1OSDs, err = link.OSDsWithoutMsgr2()
	return request, err
}

// chooseOptions joins the cluster file's options and the volume's, which win.
func (r *Request) chooseOptions(link *ceph.Link, flags []string) error {
	config := link.Cluster().CephFS
	joined, leftOut, err := volume.ClusterClientOptions(config.KernelMountOptions, config.FuseMountOptions)
	if err != nil {
		return err
	}
	for _, reason := range leftOut {
		slog.Warn("leaving out one of the cluster file's CephFS options", "because", reason)
	}
	joined.KernelMountOptions = append(joined.KernelMountOptions, r.Options.KernelMountOptions...)
	joined.FuseMountOptions = append(joined.FuseMountOptions, r.Options.FuseMountOptions...)
	if r.Client, err = volume.SortClientOptions(flags, joined); err != nil {
		return err
	}
	if r.Client.Common, err = filesystem.WithoutIdleLabels(r.Client.Common); err != nil {
		return err
	}
	// The mode goes for ceph-fuse too, so that a node without the kernel's client encrypts as well.
	isMode := func(option string) bool { return strings.HasPrefix(option, "ms_mode=") }
	r.Options.MapOptions = nil
	for _, option := range r.Client.Kernel {
		if isMode(option) {
			r.Options.MapOptions = []string{option}
		}
	}
	r.Client.Kernel = slices.DeleteFunc(r.Client.Kernel, isMode)
	settings, err := link.CurrentOptions("ms_client_mode")
	if err != nil {
		return err
	}
	return r.AddDefaults(rbd.MapDefaults{ClientMode: settings["ms_client_mode"]})
}
