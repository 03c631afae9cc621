package volume

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"
)

// MaxParameterLength bounds the value of one parameter.
const MaxParameterLength = 64 << 10

// Kubernetes and its sidecars own the parameters with this prefix.
const sidecarPrefix = "csi.storage.k8s.io/"

// A setter checks one parameter's cleaned, non-empty value and stores it.
type setter func(name, value string) error

// apply runs each parameter through its setter, and refuses one that has none.
func apply(parameters map[string]string, setters map[string]setter) error {
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		if len(parameters[name]) > MaxParameterLength {
			return ErrInvalid.Errorf("%.64s has %d bytes: at most %d are allowed", name, len(parameters[name]), MaxParameterLength)
		}
		if strings.HasPrefix(name, sidecarPrefix) {
			continue
		}
		set, known := setters[name]
		if !known {
			return unknown("parameter", name, slices.Sorted(maps.Keys(setters)))
		}
		if value := Clean(parameters[name]); value != "" {
			if err := set(name, value); err != nil {
				return err
			}
		}
	}
	return nil
}

// unknown refuses a name, and suggests the nearest allowed one.
func unknown(what, name string, allowed []string) error {
	name = name[:min(len(name), 64)]
	distance := func(other string) int {
		return levenshtein.ComputeDistance(strings.ToLower(name), strings.ToLower(other))
	}
	nearest := slices.MinFunc(allowed, func(a, b string) int { return distance(a) - distance(b) })
	return ErrInvalid.Errorf("unknown %s %q: did you mean %q? Allowed are %s", what, name, nearest, strings.Join(allowed, ", "))
}

// Clean drops what editors and shells put around a value: spaces, line ends and a byte order mark.
func Clean(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || r == '\uFEFF' })
}

// SplitList splits at commas, cleans the items and drops the empty ones.
func SplitList(text string) []string {
	var items []string
	for item := range strings.SplitSeq(text, ",") {
		if item = Clean(item); item != "" {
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

func word(into *string) setter {
	return func(name, value string) error {
		*into = value
		return CheckWord(name, value)
	}
}

func boolean(into *bool) setter {
	return func(name, value string) (err error) {
		*into, err = ParseBool(name, value)
		return err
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
		if *into, err = strconv.ParseUint(value, 10, 64); err != nil || *into < least || *into > most {
			return ErrInvalid.Errorf("%s is %.32q: allowed are whole numbers from %d to %d", name, value, least, most)
		}
		return nil
	}
}

func unsupported(reason string) setter {
	return func(name, _ string) error { return ErrInvalid.Errorf("%s is not supported: %s", name, reason) }
}
