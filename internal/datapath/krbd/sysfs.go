package krbd

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/luks"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
)

func busFile(verb string) string {
	path := filepath.Join(Bus, verb)
	if _, err := os.Stat(path + "_single_major"); err == nil {
		return path + "_single_major"
	}
	return path
}

func writeAttribute(path, text string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	_, err = unix.Write(fd, []byte(text))
	return err
}

// rbdNumber is a mapping's number in sysfs.
type rbdNumber string

func (n rbdNumber) attribute(name string) (string, error) {
	return blockdev.ReadAttribute(filepath.Join(Bus, "devices", string(n), name))
}

func (n rbdNumber) device() blockdev.Device { return blockdev.Device("rbd" + n) }

// named goes by the key's name, which the kernel shows with the rest of the map line.
func (n rbdNumber) named(name string) bool {
	line, _ := n.attribute("config_info")
	return strings.Contains(line, ",key="+name+",")
}

func findRBD(name string) rbdNumber {
	entries, _ := os.ReadDir(filepath.Join(Bus, "devices"))
	for _, entry := range entries {
		if number := rbdNumber(entry.Name()); number.named(name) {
			return number
		}
	}
	return ""
}

func numberOf(device blockdev.Device) rbdNumber {
	return rbdNumber(strings.TrimPrefix(string(device), "rbd"))
}

// Find returns the device that pods have of the mapping of that name, or "".
func Find(name string) blockdev.Device {
	if number := findRBD(name); number != "" {
		return cmp.Or(luks.Find(name), number.device())
	}
	return ""
}

var kernelKeyName = regexp.MustCompile(`,key=(` + datapath.NamePrefix + `[0-9a-f]+),`)

// NameOf returns the name of a device's mapping, or "" if it is not a krbd device of Palisade's.
func NameOf(device blockdev.Device) string {
	if name := luks.NameOf(device); strings.HasPrefix(name, datapath.NamePrefix) && findRBD(name) != "" {
		return name
	}
	line, _ := numberOf(device).attribute("config_info")
	if match := kernelKeyName.FindStringSubmatch(line); match != nil {
		return match[1]
	}
	return ""
}
