package volume

import (
	"errors"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// MaxParameterLength bounds the value of one parameter.
const MaxParameterLength = 64 << 10

// Kubernetes and its sidecars own the parameters with this prefix.
const sidecarPrefix = "csi.storage.k8s.io/"

// The parameters that name Secrets once had no prefix. The sidecars still read those names, and pass them on.
var oldSecretParameter = regexp.MustCompile(`^csi[A-Za-z]+Secret(Name|Namespace)$`)

// anyCase are names that match in upper or lower case. The provisioner reads fsType that way, and ceph-csi has
// changed the case of its limits' names.
var anyCase = append([]string{"fsType"}, nbdLimits...)

// A setter checks one parameter's cleaned, non-empty value and stores it.
type setter func(name, value string) error

// apply runs each parameter through its setter, and returns a warning for each that has no effect.
func apply(parameters map[string]string, setters map[string]setter) (Warnings, error) {
	var warnings Warnings
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		err := applyOne(name, parameters[name], setters)
		if reason, harmless := errors.AsType[ignored](err); harmless {
			warnings.add(name, reason)
		} else if err != nil {
			return nil, err
		}
	}
	return warnings, nil
}

func applyOne(name, value string, setters map[string]setter) error {
	if len(value) > MaxParameterLength {
		return ErrInvalid.Errorf("%.64s has %d bytes: at most %d are allowed", name, len(value), MaxParameterLength)
	}
	value = Clean(value)
	if value == "" || forSidecars(name) {
		return nil
	}
	if set, known := setters[usualCase(name)]; known {
		return set(name, value)
	}
	return judgeUnknown(name, value, setters)
}

func forSidecars(name string) bool {
	return strings.HasPrefix(name, sidecarPrefix) || oldSecretParameter.MatchString(name)
}

func usualCase(name string) string {
	for _, usual := range anyCase {
		if strings.EqualFold(name, usual) {
			return usual
		}
	}
	return name
}

// Clean drops what editors and shells put around a value: spaces, line ends and a byte order mark.
func Clean(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || r == '\uFEFF' })
}

// SplitList splits at commas, cleans the items and drops the empty ones.
func SplitList(text string) []string {
	var items []string
	for item := range strings.SplitSeq(text, ",") {
		item = Clean(item)
		if item != "" {
			items = append(items, item)
		}
	}
	return items
}

// ParseBool reads a boolean as YAML and people write it.
func ParseBool(name, value string) (bool, error) {
	switch strings.ToLower(Clean(value)) {
	case "true", "yes", "on", "t", "1":
		return true, nil
	case "false", "no", "off", "f", "0":
		return false, nil
	}
	return false, ErrInvalid.Errorf("%s is %.32q: allowed are true and false", name, value)
}

const (
	day         = 24 * time.Hour
	longestDays = 3650
)

// parseDuration reads Go's durations, and whole days such as 7d.
func parseDuration(value string) (_ time.Duration, ok bool) {
	text := strings.ToLower(strings.ReplaceAll(value, " ", ""))
	duration, err := time.ParseDuration(text)
	if count, inDays := strings.CutSuffix(text, "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(count, 10, 12)
		duration = time.Duration(days) * day
	}
	return duration, err == nil && duration >= 0 && duration <= longestDays*day
}

func word(into *string) setter {
	return func(name, value string) error {
		*into = value
		return CheckWord(name, value)
	}
}

func oneOf[T ~string](into *T, allowed ...string) setter {
	return func(name, value string) error {
		if !slices.Contains(allowed, strings.ToLower(value)) {
			return ErrInvalid.Errorf("%s is %.32q: allowed are %s", name, value, strings.Join(allowed, ", "))
		}
		*into = T(strings.ToLower(value))
		return nil
	}
}

func number(into *uint64, least, most uint64) setter {
	return func(name, value string) (err error) {
		*into, err = strconv.ParseUint(value, 10, 64)
		if err != nil || *into < least || *into > most {
			return ErrInvalid.Errorf("%s is %.32q: allowed are whole numbers from %d to %d", name, value, least, most)
		}
		return nil
	}
}

func unsupported(reason string) setter {
	return func(name, _ string) error { return notSupported(name, reason) }
}

func notSupported(what, reason string) error {
	return ErrInvalid.Errorf("%s is not supported: %s", what, reason)
}

// onlyFalse takes a boolean, and refuses true.
func onlyFalse(reason string) setter {
	return func(name, value string) error {
		if on, err := ParseBool(name, value); err != nil || !on {
			return err
		}
		return notSupported(name+`: "true"`, reason)
	}
}
