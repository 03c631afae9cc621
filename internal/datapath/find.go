package datapath

import (
	"path/filepath"
	"regexp"
	"strings"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Found is a mapping as the kernel shows it, for a plugin that has lost its own notes.
type Found struct {
	Mounter volume.Mounter
	Device  blockdev.Device
	// Dir is FUSE.Dir as it was when the mapping was made.
	Dir string
}

var kernelKeyName = regexp.MustCompile(`,key=(` + namePrefix + `[0-9a-f]+),`)

// NameOf returns the name of the mapping that a device belongs to, or "" if it is not Palisade's.
func NameOf(device blockdev.Device) string {
	if name := device.BackingName(); strings.HasPrefix(name, namePrefix) {
		return name
	}
	line, _ := rbdNumber(strings.TrimPrefix(string(device), "rbd")).attribute("config_info")
	if match := kernelKeyName.FindStringSubmatch(line); match != nil {
		return match[1]
	}
	return ""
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
	if number := findRBD(name); number != "" {
		return Found{Mounter: volume.KRBD, Device: number.device()}, true
	}
	found = Found{Mounter: volume.FUSE, Device: blockdev.FindLoop(name)}
	for _, mount := range mounts {
		if dir := fuseDir(filepath.Dir(mount.Mountpoint)); mount.FSType == fuseType && dir.name() == name {
			found.Dir = filepath.Dir(string(dir))
		}
	}
	return found, found.Device != "" || found.Dir != ""
}
