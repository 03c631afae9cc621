// Package discover asks the kernel which mappings exist, on any data path and whatever the node's state folder says.
package discover

import (
	"path/filepath"
	"strings"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/fuse"
	"github.com/palisade-csi/palisade/internal/datapath/krbd"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Found is a mapping as the kernel shows it, for a plugin that has lost its state folder.
type Found struct {
	Mounter volume.Mounter
	Device  blockdev.Device
	// Dir is fuse.Mapper.Dir as it was when the mapping was made.
	Dir string
}

// NameOf returns the name of the mapping that a device belongs to, or "" if it is not Palisade's.
func NameOf(device blockdev.Device) string {
	if name := device.BackingName(); strings.HasPrefix(name, datapath.NamePrefix) {
		return name
	}
	return krbd.NameOf(device)
}

// Names returns the name of each mapping on this machine that has a device.
func Names() (names []string) {
	paths, _ := filepath.Glob("/sys/block/*")
	for _, path := range paths {
		if name := NameOf(blockdev.Device(filepath.Base(path))); name != "" {
			names = append(names, name)
		}
	}
	return names
}

// Find returns what is left of the mapping of that name.
func Find(name string, mounts filesystem.Mounts) (found Found, exists bool) {
	if device := krbd.Find(name); device != "" {
		return Found{Mounter: volume.KRBD, Device: device}, true
	}
	found = Found{Mounter: volume.FUSE, Device: blockdev.FindLoop(name), Dir: fuse.FindDir(name, mounts)}
	return found, found.Device != "" || found.Dir != ""
}
