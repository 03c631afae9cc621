package volume

import (
	"regexp"
	"slices"
	"strings"
)

const maxMountFlag = 1024

var (
	// An SELinux context is quoted, as it may hold commas.
	mountFlagItem   = regexp.MustCompile(`(?:[^,"]|"[^"]*"?)+`)
	quotedContext   = regexp.MustCompile(`^(fs|def|root)?context="[A-Za-z0-9_.:,-]+"$`)
	selinuxCategory = regexp.MustCompile(`^c[0-9]+(\.c[0-9]+)?$`)
	plainMountFlag  = regexp.MustCompile(`^([a-z][a-z0-9_]*|X-mount\.(owner|group|mode))(=[A-Za-z0-9_.:+*-]*)?$`)
)

// These tell mount(8) or the filesystem to do something other than mount this whole volume here.
var unsafeMountFlags = map[string][]string{
	"it would not mount the volume's filesystem": {
		"bind", "rbind", "move", "remount", "loop", "offset", "sizelimit", "encryption", "helper", "uhelper",
	},
	"propagation is set by the pod's mountPropagation": {
		"shared", "rshared", "slave", "rslave", "private", "rprivate", "unbindable", "runbindable",
	},
	"it names another device":         {"journal_dev", "journal_path", "logdev", "rtdev", "source"},
	"use the pod's subPath":           {"X-mount.subdir"},
	"use the pod's hostUsers setting": {"X-mount.idmap"},
}

// ParseMountFlags checks a capability's mount flags and returns one option an item.
// It leaves out those that only mean something in fstab.
func ParseMountFlags(flags []string) ([]string, error) {
	var options []string
	for _, flag := range flags {
		for _, option := range mountFlagItem.FindAllString(flag, -1) {
			option = Clean(option)
			if option == "" || onlyForFstab(option) {
				continue
			}
			if err := checkMountFlag(option); err != nil {
				return nil, err
			}
			options = append(options, option)
		}
	}
	return options, nil
}

// onlyForFstab reports whether an option speaks to "mount -a", systemd or a desktop, and never reaches the kernel.
// Passing them on would do harm: with nofail, mount(8) reports success when the device is missing.
func onlyForFstab(option string) bool {
	name, _, _ := strings.Cut(option, "=")
	switch {
	case strings.Count(option, `"`)%2 != 0:
		return false // the open quote has swallowed the options after it
	case strings.HasPrefix(name, "X-mount."): // mount(8) acts on these itself
		return slices.Contains([]string{"X-mount.mkdir", "X-mount.noloop", "X-mount.nocanonicalize"}, name)
	case strings.HasPrefix(name, "x-"), strings.HasPrefix(name, "X-"):
		return true
	}
	return slices.Contains([]string{"_netdev", "nofail", "defaults", "auto", "noauto", "comment"}, name)
}

func checkMountFlag(option string) error {
	// Only the name is shown: CSI allows secrets in mount flags.
	name, _, _ := strings.Cut(option, "=")
	refuse := func(reason string) error {
		return ErrInvalid.Errorf("mountOptions (mount_flags) has %.32q: %s", name, reason)
	}
	for reason, names := range unsafeMountFlags {
		if slices.Contains(names, name) {
			return refuse("that is not supported: " + reason)
		}
	}
	switch {
	case len(option) > maxMountFlag:
		return refuse("it is too long")
	case selinuxCategory.MatchString(option):
		return refuse(`an SELinux context with a comma needs double quotes, as in context="…:s0:c1,c2"`)
	case plainMountFlag.MatchString(option), quotedContext.MatchString(option):
		return nil
	}
	return refuse("allowed are the options of mount(8), ext4 and XFS, " +
		"as name or name=value, such as noatime or commit=30")
}
