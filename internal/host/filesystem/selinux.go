package filesystem

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/palisade-csi/palisade/internal/volume"
)

// Labels returns the mount flags that set an SELinux context, sorted and without their quotes.
func Labels(flags []string) []string {
	var labels []string
	for _, flag := range flags {
		switch name, _, _ := strings.Cut(flag, "="); name {
		case "context", "fscontext", "defcontext", "rootcontext":
			labels = append(labels, strings.ReplaceAll(flag, `"`, ""))
		}
	}
	slices.Sort(labels)
	return slices.Compact(labels)
}

// CheckLabelled refuses a filesystem at path that lacks a context which the flags set. Unless mount(8) sees both
// /etc/selinux/config and a writable /sys/fs/selinux, it drops them without a word, and SELinux then denies the pod.
// Where SELinux is off, nothing denies the pod, so that is only a warning.
func CheckLabelled(path string, flags []string) error {
	labels := Labels(flags)
	if len(labels) == 0 {
		return nil
	}
	mounts, err := ReadMounts()
	if err != nil {
		return err
	}
	return mounts.checkLabelled(path, labels)
}

// checkLabelled compares only names: the kernel shows a context in a form of its own.
func (m Mounts) checkLabelled(path string, labels []string) error {
	info := m.at(path)
	if info == nil {
		return fmt.Errorf("nothing is mounted at %s", path)
	}
	for _, label := range labels {
		name, _, _ := strings.Cut(label, "=")
		switch {
		case strings.Contains(","+info.VFSOptions, ","+name+"="):
		case hasSELinux(info):
			return volume.ErrRefused.Errorf("the mount option %s= was not applied, as mount(8) did not see that "+
				"SELinux is on: set the Helm value node.selinux, then restart the volume's pods", name)
		default:
			slog.Warn("SELinux is off on this node, so a mount option has no effect", "option", name, "path", path)
		}
	}
	return nil
}

// WithoutIdleLabels drops the SELinux contexts where SELinux is off, as mount(8) does. They would fail the mount.
func WithoutIdleLabels(flags []string) ([]string, error) {
	if !slices.ContainsFunc(flags, volume.IsLabel) {
		return flags, nil
	}
	mounts, err := ReadMounts()
	if err != nil || slices.ContainsFunc(mounts, hasSELinux) {
		return flags, err
	}
	return slices.DeleteFunc(slices.Clone(flags), volume.IsLabel), nil
}

// hasSELinux goes by seclabel, which the kernel adds to an ext4, an XFS, /dev and /sys once SELinux has a policy.
func hasSELinux(mount *mountinfo.Info) bool {
	return slices.Contains(strings.Split(mount.VFSOptions, ","), "seclabel")
}
