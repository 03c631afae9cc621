package volume

import (
	"regexp"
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
			return nil, ErrInvalid.Errorf("mkfsOptions has %.32q: allowed for %s are -%s",
				argument, filesystem, strings.Join(allowed, " -"))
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
			return nil, ErrInvalid.Errorf("mkfsOptions: %s is %.64q: "+
				"allowed are letters, digits and _^=,.:+-, naming no file, device or offset", flag, value)
		}
	}
	return arguments, nil
}
