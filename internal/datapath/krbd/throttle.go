package krbd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

const ownCgroups = "/sys/fs/cgroup"

// Limit has the kernel throttle the device. The root cgroup takes no limit, so each cgroup right
// below it gets one. All pods are under one of those. The limits go with the device.
func (m Mapper) Limit(_ string, device blockdev.Device, limits volume.Limits) error {
	files, err := m.limitFiles()
	if err != nil {
		if limits == (volume.Limits{}) {
			return nil
		}
		return volume.ErrRefused.Errorf("krbd cannot enforce I/O limits here: %w; use mounter: fuse, or no limits", err)
	}
	number, err := device.Number()
	if err != nil {
		return err
	}
	line := fmt.Sprintf("%s riops=%s wiops=%s rbps=%s wbps=%s", number,
		orMax(limits.ReadIOPS), orMax(limits.WriteIOPS), orMax(limits.ReadBPS), orMax(limits.WriteBPS))
	for _, file := range files {
		err := writeAttribute(file, line)
		if err != nil && !errors.Is(err, os.ErrNotExist) { // a cgroup may be removed at any time
			return volume.ErrRefused.Errorf("krbd cannot enforce I/O limits here: write %s: %w", file, err)
		}
	}
	return nil
}

func (m Mapper) limitFiles() ([]string, error) {
	root := m.HostCgroups
	if root == "" {
		root = ownCgroups
		// Every cgroup but the root has this file.
		if _, err := os.Stat(filepath.Join(root, "cgroup.type")); err == nil {
			return nil, errors.New("the node plugin is in a container, and has no --host-cgroups")
		}
	}
	controllers, err := blockdev.ReadAttribute(filepath.Join(root, "cgroup.subtree_control"))
	if err != nil {
		return nil, errors.New("the node does not use cgroup v2")
	}
	if !slices.Contains(strings.Fields(controllers), "io") {
		return nil, errors.New("the node's cgroups do not have the io controller")
	}
	files, err := filepath.Glob(filepath.Join(root, "*", "io.max"))
	if err == nil && len(files) == 0 {
		err = errors.New("no cgroup has io.max, as in a kernel without CONFIG_BLK_DEV_THROTTLING")
	}
	return files, err
}

func orMax(limit uint64) string {
	if limit == 0 {
		return "max"
	}
	return strconv.FormatUint(limit, 10)
}
