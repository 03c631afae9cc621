package lab

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/lab/guest"
)

// preflight names everything that the machine lacks, settles whether nodes are guests, and finds the lab's programs.
func (o *Options) preflight(ctx context.Context) (programs []string, err error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the lab needs root, for network namespaces, mounts and loop devices: use sudo")
	}
	if o.Mounter == KRBD && !o.Guests {
		o.Guests = !available(ctx, "/sys/bus/rbd", "rbd") || o.CephFS // a kernel mount could not be powered off here
	}
	packageOf := map[string]string{
		"ceph-mon": "ceph-mon", "ceph-mgr": "ceph-mgr", "ceph-osd": "ceph-osd", "monmaptool": "ceph-base",
		"ceph": "ceph-common", "rados": "ceph-common", "rbd": "ceph-common", "ceph-authtool": "ceph-common",
		"ip": "iproute2", "nsenter": "util-linux", "setpriv": "util-linux", "mkfs.ext4": "e2fsprogs",
	}
	if o.CephFS {
		maps.Copy(packageOf, map[string]string{"ceph-mds": "ceph-mds", "ceph-fuse": "ceph-fuse"})
	}
	if o.Guests {
		maps.Copy(packageOf, map[string]string{
			guest.QEMU: "qemu-system-x86", "busybox": "busybox-static", "cpio": "cpio", "depmod": "kmod", "xz": "xz-utils",
		})
	} else if o.Mounter == Fuse {
		if !available(ctx, "/dev/fuse", "fuse") {
			err = errors.Join(err, errors.New("the lab needs FUSE, but /dev/fuse cannot be opened: in a container, run it privileged"))
		}
		if !available(ctx, "/dev/loop-control", "loop") {
			err = errors.Join(err, errors.New("the lab needs loop devices, but /dev/loop-control cannot be opened: in a container, run it privileged"))
		}
	}
	var tools, packages []string
	for tool, pkg := range packageOf {
		if findTool(tool) == "" {
			tools, packages = append(tools, tool), append(packages, pkg)
		}
	}
	if len(tools) > 0 {
		slices.Sort(tools)
		slices.Sort(packages)
		err = errors.Join(err, fmt.Errorf("the lab needs %s: on Debian or Ubuntu, run \"apt-get install %s\"",
			strings.Join(tools, ", "), strings.Join(slices.Compact(packages), " ")))
	}
	for _, name := range []string{"palisade", "palisade-lab"} {
		path, missing := o.findProgram(name)
		programs, err = append(programs, path), errors.Join(err, missing)
	}
	return programs, err
}

// available reports whether path can be opened, if need be after loading the module that provides it.
func available(ctx context.Context, path, module string) bool {
	opens := func() bool {
		file, err := os.Open(path)
		return err == nil && file.Close() == nil
	}
	return opens() || (exec.CommandContext(ctx, findTool("modprobe"), module).Run() == nil && opens())
}

func findTool(name string) string {
	for _, dir := range filepath.SplitList(toolPath()) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path
		}
	}
	return ""
}
