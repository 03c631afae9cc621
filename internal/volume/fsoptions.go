package volume

import (
	"regexp"
	"slices"
	"strings"
)

// The mkfs flags that a class may use, as in getopt: a colon follows those that take a value.
var mkfsFlags = map[string]string{
	Ext4: "b:C:e:E:g:G:i:I:J:L:m:N:O:T:Fjq",
	XFS:  "b:d:i:l:L:m:n:s:fKq",
}

var (
	mkfsValue = regexp.MustCompile(`^[A-Za-z0-9_^][A-Za-z0-9_^=,.:+-]*$`)
	// These make mkfs read or write something other than the volume.
	mkfsElsewhere = regexp.MustCompile(`(^|,)(device|file|logdev|name|offset|rtdev)($|=|,)`)
)

// MkfsArguments checks mkfsOptions for a filesystem, or for any if it is "", and splits them.
func MkfsArguments(filesystem, options string) ([]string, error) {
	if filesystem == "" {
		if arguments, err := MkfsArguments(XFS, options); err == nil {
			return arguments, nil
		}
		filesystem = Ext4
	}
	flags, arguments := mkfsFlags[filesystem], strings.Fields(options)
	for i := 0; i < len(arguments); i++ {
		argument := arguments[i]
		if len(argument) < 2 || argument[0] != '-' || argument[1] == ':' || !strings.Contains(flags, argument[1:2]) {
			allowed := strings.Split(strings.ReplaceAll(flags, ":", ""), "")
			return nil, ErrInvalid.Errorf("mkfsOptions has %.32q: allowed for %s are -%s", argument, filesystem, strings.Join(allowed, " -"))
		}
		flag, value := argument[:2], argument[2:]
		if !strings.Contains(flags, flag[1:]+":") {
			if value != "" {
				return nil, ErrInvalid.Errorf("mkfsOptions: %s takes no value", flag)
			}
			continue
		}
		if value == "" && i+1 < len(arguments) {
			i++
			value = arguments[i]
		}
		if !mkfsValue.MatchString(value) || mkfsElsewhere.MatchString(value) {
			return nil, ErrInvalid.Errorf("mkfsOptions: %s is %.64q: allowed are letters, digits and _^=,.:+-, naming no file, device or offset", flag, value)
		}
	}
	return arguments, nil
}

var (
	// An SELinux context is quoted, as it may hold commas.
	mountFlagItem    = regexp.MustCompile(`(?:[^,"]|"[^"]*"?)+`)
	mountFlagPattern = regexp.MustCompile(`^([a-z][a-z0-9_]*(=[A-Za-z0-9_.:+-]+)?|(fs|def|root)?context="[A-Za-z0-9_.:,-]+")$`)
	// These tell mount(8) to do something other than mount this device here, or hide its failure.
	notFilesystemFlags = []string{
		"bind", "rbind", "move", "remount", "loop", "offset", "sizelimit", "helper", "uhelper", "nofail",
		"shared", "rshared", "slave", "rslave", "private", "rprivate", "unbindable", "runbindable",
		"journal_dev", "journal_path", "logdev", "rtdev",
	}
)

// ParseMountFlags checks a capability's mount flags and returns one option an item.
func ParseMountFlags(flags []string) ([]string, error) {
	var options []string
	for _, flag := range flags {
		for _, option := range mountFlagItem.FindAllString(flag, -1) {
			if option = Clean(option); option == "" {
				continue
			}
			// Only the name is shown: CSI allows secrets in mount flags.
			name, _, _ := strings.Cut(option, "=")
			if len(option) > 1024 || !mountFlagPattern.MatchString(option) || slices.Contains(notFilesystemFlags, name) {
				return nil, ErrInvalid.Errorf("mount_flags has %.32q: allowed are the options of ext4 or XFS that name no other device, "+
					"as name or name=value, such as noatime or discard", name)
			}
			options = append(options, option)
		}
	}
	return options, nil
}
