package volume

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Mounter is a data path.
type Mounter string

// The values of the mounter parameter and flag.
const (
	AutoMounter Mounter = "auto"
	KRBD        Mounter = "krbd"
	FUSE        Mounter = "fuse"
)

// ParseMounter reads the name of a data path.
func ParseMounter(name, value string) (Mounter, error) {
	switch mounter := Mounter(strings.ToLower(Clean(value))); mounter {
	case AutoMounter, KRBD, FUSE:
		return mounter, nil
	case "rbd":
		return KRBD, nil
	}
	return "", ErrInvalid.Errorf("%s is %.32q: allowed are auto, krbd (or rbd) and fuse", name, value)
}

// NodeOptions are the class parameters that act on the node.
type NodeOptions struct {
	Exclusivity      Exclusivity `json:"exclusivity"`
	Mounter          Mounter     `json:"mounter"`
	TryOtherMounters bool        `json:"tryOtherMounters,omitempty"`
	MapOptions       []string    `json:"mapOptions,omitempty"`
	ForceUnmap       bool        `json:"forceUnmap,omitempty"`
	MkfsOptions      string      `json:"mkfsOptions,omitempty"`
	TrimEvery        TrimPeriod  `json:"trimEvery,omitempty"`
	// These two are for CephFS.
	KernelMountOptions []string `json:"kernelMountOptions,omitempty"`
	FuseMountOptions   []string `json:"fuseMountOptions,omitempty"`
}

// DefaultNodeOptions returns the options of a class that sets none.
func DefaultNodeOptions() NodeOptions { return NodeOptions{Exclusivity: PerNode, Mounter: AutoMounter} }

// With returns the options as a PV's volume attributes override them. Attributes that are not node options pass.
func (o NodeOptions) With(attributes map[string]string) (NodeOptions, error) {
	setters := o.setters()
	if DescribesCephFS(attributes) {
		setters = o.cephFSSetters()
	}
	own := maps.Clone(attributes)
	maps.DeleteFunc(own, func(name, _ string) bool { return setters[name] == nil })
	_, err := apply(own, setters)
	return o, err
}

// MapOption returns the value of a map option, and whether it is set.
func (o NodeOptions) MapOption(name string) (string, bool) {
	for _, option := range slices.Backward(o.MapOptions) {
		if key, value, _ := strings.Cut(option, "="); key == name {
			return value, true
		}
	}
	return "", false
}

func (o *NodeOptions) setters() map[string]setter {
	return map[string]setter{
		"exclusivity":      exclusivity(&o.Exclusivity),
		"tryOtherMounters": o.setTryOtherMounters,
		"mounter":          o.setMounter,
		"mapOptions":       o.setMapOptions,
		"unmapOptions":     o.setUnmapOptions,
		"mkfsOptions": func(_, value string) error {
			o.MkfsOptions = strings.Join(strings.Fields(value), " ")
			_, err := MkfsArguments("", value)
			return err
		},
		"trimEvery": func(name, value string) (err error) {
			o.TrimEvery, err = ParseTrimPeriod(name, value)
			return err
		},
	}
}

func (o *NodeOptions) setTryOtherMounters(name, value string) error {
	on, err := ParseBool(name, value)
	if err != nil {
		return ignoredBecause("its value is neither true nor false")
	}
	o.TryOtherMounters = on
	return nil
}

// setMounter ignores a mounter that ceph-csi does not know either, such as CephFS's "kernel".
func (o *NodeOptions) setMounter(name, value string) error {
	mounter, err := ParseMounter(name, value)
	switch {
	case err == nil:
		o.Mounter = mounter
	case nearMiss(value, []string{"rbd-nbd", "rbd", string(KRBD), string(FUSE), string(AutoMounter)}) == "":
		return ignoredBecause("its value is none of auto, krbd (or rbd) and fuse")
	}
	return err
}

func (o *NodeOptions) setMapOptions(name, value string) error {
	options, err := krbdOptions(name, value)
	if err != nil {
		return err
	}
	options, warning := withoutNoopOptions(options)
	o.MapOptions = options
	return cmp.Or(CheckMapOptions(options), warning)
}

func (o *NodeOptions) setUnmapOptions(name, value string) error {
	options, err := krbdOptions(name, value)
	if err != nil {
		return err
	}
	options, warning := withoutNoopOptions(options)
	for _, option := range options {
		if option != "force" {
			return unknown(name+" entry", option, []string{"force"})
		}
	}
	o.ForceUnmap = len(options) > 0
	return warning
}

// noopOptions are meant for the rbd program, which Palisade does not run, or only restate a default.
var noopOptions = []string{"udev", "noudev", "rw", "nocephx_require_signatures"}

// withoutNoopOptions drops the noopOptions. If there were any, it also returns the warning for a setter to return.
func withoutNoopOptions(options []string) (kept []string, warning error) {
	var dropped []string
	for _, option := range options {
		if !slices.Contains(noopOptions, option) {
			kept = append(kept, option)
		} else if !slices.Contains(dropped, option) {
			dropped = append(dropped, option)
		}
	}
	if len(dropped) > 0 {
		warning = ignored("has options that change nothing here and are ignored: " + strings.Join(dropped, ", "))
	}
	return kept, warning
}

// krbdOptions picks krbd's options out of "krbd:a,b;nbd:c". No prefix means krbd.
func krbdOptions(name, text string) ([]string, error) {
	var options []string
	for section := range strings.SplitSeq(text, ";") {
		mounter, list, prefixed := strings.Cut(section, ":")
		if !prefixed || strings.ContainsAny(mounter, "=,") {
			mounter, list = "krbd", section
		}
		switch strings.ToLower(Clean(mounter)) {
		case "krbd":
			options = append(options, SplitList(list)...)
		case "nbd": // applies only where rbd-nbd maps the image, which is never
		default:
			return nil, ErrInvalid.Errorf("%s has the prefix %.32q: allowed are krbd: and nbd:", name, mounter)
		}
	}
	return options, nil
}

const positive = `[1-9][0-9]{0,8}`

// allowedMapOptions holds the pattern of each option's value; "" is for a bare flag.
var allowedMapOptions = map[string]string{
	"abort_on_full": "", "exclusive": "", "lock_on_read": "", "noshare": "", "notrim": "", "rxbounce": "",
	"crc": "", "nocrc": "", "tcp_nodelay": "", "notcp_nodelay": "",
	"cephx_require_signatures": "", "cephx_sign_messages": "",
	"alloc_size": positive, "lock_timeout": positive, "mount_timeout": positive,
	"osd_idle_ttl": positive, "osdkeepalive": positive, "queue_depth": positive,
	"compression_hint":  "none|compressible|incompressible",
	"ms_mode":           "legacy|crc|secure|prefer-crc|prefer-secure",
	"read_from_replica": "no",
}

var unsafeMapOptions = map[string]string{
	"share":               "a fence would then hit every volume on the node",
	"osd_request_timeout": "a write that timed out may still land later",
	"crush_location":      "it serves reads from replicas, which can miss a fence",
}

// CheckMapOptions lets through only options that are safe in the kernel's map string.
func CheckMapOptions(options []string) error {
	for _, option := range options {
		key, value, hasValue := strings.Cut(option, "=")
		if reason, unsafe := unsafeMapOptions[key]; unsafe {
			return notSupported("mapOptions: "+key, reason)
		}
		pattern, allowed := allowedMapOptions[key]
		switch {
		case !allowed:
			return unknown("mapOptions entry", key, slices.Sorted(maps.Keys(allowedMapOptions)))
		case pattern == "" && hasValue:
			return ErrInvalid.Errorf("mapOptions: %s takes no value", key)
		case !regexp.MustCompile(`^(` + pattern + `)$`).MatchString(value):
			allowed := strings.NewReplacer(positive, "whole numbers from 1", "|", ", ").Replace(pattern)
			return ErrInvalid.Errorf("mapOptions: %s is %.32q: allowed are %s", key, value, allowed)
		}
	}
	return nil
}
