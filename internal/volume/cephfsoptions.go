package volume

import (
	"maps"
	"regexp"
	"slices"
	"strings"
)

// optionPatterns holds the pattern of each allowed option's value; "" is for a bare flag.
type optionPatterns map[string]string

const count = `[0-9]{1,10}`

var kernelClientOptions = optionPatterns{
	"rbytes": "", "norbytes": "", "dirstat": "", "nodirstat": "", "dcache": "", "nodcache": "", "acl": "", "noacl": "",
	"asyncreaddir": "", "noasyncreaddir": "", "wsync": "", "nowsync": "", "quotadf": "", "noquotadf": "",
	"copyfrom": "", "nocopyfrom": "", "ino32": "", "noino32": "", "poolperm": "", "nopoolperm": "",
	"pagecache": "", "nopagecache": "", "require_active_mds": "", "noshare": "", "rxbounce": "",
	"crc": "", "nocrc": "", "tcp_nodelay": "", "notcp_nodelay": "",
	"cephx_require_signatures": "", "cephx_sign_messages": "",
	"rsize": count, "wsize": count, "rasize": count, "caps_max": count,
	"readdir_max_bytes": positive, "readdir_max_entries": positive, "write_congestion_kb": positive,
	"caps_wanted_delay_min": positive, "caps_wanted_delay_max": positive,
	"mount_timeout": positive, "osdkeepalive": positive, "osd_idle_ttl": positive,
	"ms_mode":           "legacy|crc|secure|prefer-crc|prefer-secure",
	"recover_session":   "no",
	"read_from_replica": "no",
}

var fuseClientOptions = optionPatterns{"max_read": positive, "default_permissions": ""}

const comesBack = "a fenced client would come back under a new address"

// unsafeClientOptions are refused, unless their pattern allows the value.
var unsafeClientOptions = map[string]string{
	"recover_session": comesBack, "client_reconnect_stale": comesBack,
	"share":               "a fence would then hit every volume on the node",
	"osd_request_timeout": unsafeMapOptions["osd_request_timeout"],
	"crush_location":      unsafeMapOptions["crush_location"],
	"read_from_replica":   unsafeMapOptions["crush_location"],
}

// idleClientOptions restate a default, or are for mount.ceph or a person at a terminal.
var idleClientOptions = []string{
	"debug", "allow_other", "nonempty", "big_writes", "_netdev", "rw", "client_reconnect_stale=false",
}

// Flags of any filesystem. Each pod's bind mount takes the first kind, and the client's own mount the second.
var (
	bindFlags = []string{
		"ro", "rw", "dev", "nodev", "exec", "noexec", "suid", "nosuid", "atime", "noatime", "diratime", "nodiratime",
		"relatime", "norelatime", "strictatime", "nosymfollow", "async", "lazytime", "nolazytime",
	}
	superblockFlags = []string{"sync", "dirsync"}
)

// blockFilesystemFlags mean nothing to CephFS. They come with the claims of a block class.
var blockFilesystemFlags = strings.Fields(`discard nodiscard debug errors commit data barrier nobarrier user_xattr
	nouuid norecovery noload journal_checksum journal_async_commit delalloc nodelalloc dioread_nolock dioread_lock
	auto_da_alloc noauto_da_alloc init_itable noinit_itable stripe max_batch_time min_batch_time grpid nogrpid
	quota noquota usrquota grpquota prjquota uquota gquota pquota inode32 inode64 allocsize largeio nolargeio
	logbufs logbsize sunit swidth swalloc noalign attr2 filestreams`)

func (p optionPatterns) check(field, option string) error {
	key, value, hasValue := strings.Cut(option, "=")
	pattern, known := p[key]
	switch reason := unsafeClientOptions[strings.ReplaceAll(key, "-", "_")]; {
	case known && hasValue == (pattern != "") && regexp.MustCompile(`^(`+pattern+`)$`).MatchString(value):
		return nil
	case reason != "":
		return notSupported(field+": "+key, reason)
	case !known:
		return unknown(field+" entry", key, slices.Sorted(maps.Keys(p)))
	case pattern == "":
		return ErrInvalid.Errorf("%s: %s takes no value", field, key)
	}
	allowed := strings.NewReplacer(positive, "whole numbers from 1", count, "whole numbers", "|", ", ").Replace(pattern)
	return ErrInvalid.Errorf("%s: %s is %.32q: allowed are %s", field, key, value, allowed)
}

// parseClientOptions checks kernelMountOptions or fuseMountOptions, and drops what changes nothing.
func parseClientOptions(field, text string, patterns optionPatterns) (options []string, warning error) {
	for _, option := range mountFlagItem.FindAllString(text, -1) {
		switch option = strings.TrimPrefix(Clean(option), "--"); {
		case option == "":
		case slices.Contains(idleClientOptions, option):
			warning = ignored("has " + option + ", which changes nothing here and is ignored")
		case isCommonFlag(option):
			options = append(options, option)
		default:
			if err := patterns.check(field, option); err != nil {
				return nil, err
			}
			options = append(options, option)
		}
	}
	return options, warning
}

func isCommonFlag(option string) bool {
	return slices.Contains(bindFlags, option) || slices.Contains(superblockFlags, option) || IsLabel(option)
}

// IsLabel reports whether a mount flag is a well-formed SELinux context.
func IsLabel(option string) bool {
	name, _, _ := strings.Cut(option, "=")
	isContext := slices.Contains([]string{"context", "fscontext", "defcontext", "rootcontext"}, name)
	return isContext && checkMountFlag(option) == nil
}

// ClientOptions are the options of a CephFS mount, sorted by who takes them.
type ClientOptions struct {
	// Kernel and Fuse are each for one client, and Common for either. Bind is for each pod's mount.
	Kernel, Fuse, Common, Bind []string
}

// SortClientOptions checks a volume's mount flags and client options. Of two that contradict, the later wins.
func SortClientOptions(mountFlags []string, node NodeOptions) (sorted ClientOptions, _ error) {
	for _, option := range slices.Concat(node.KernelMountOptions, node.FuseMountOptions, mountFlags) {
		name, _, _ := strings.Cut(option, "=")
		_, forFuse := fuseClientOptions[name]
		into, patterns := &sorted.Kernel, kernelClientOptions
		switch {
		case slices.Contains(bindFlags, option):
			sorted.Bind = append(sorted.Bind, option)
			continue
		case isCommonFlag(option):
			sorted.Common = append(sorted.Common, option)
			continue
		case slices.Contains(blockFilesystemFlags, name), slices.Contains(idleClientOptions, option),
			strings.HasPrefix(name, "X-mount."):
			continue
		case forFuse:
			into, patterns = &sorted.Fuse, fuseClientOptions
		}
		if err := patterns.check("mountOptions", option); err != nil {
			return sorted, err
		}
		*into = append(*into, option)
	}
	return sorted, nil
}

// ClusterClientOptions reads the cluster file's kernelMountOptions and fuseMountOptions. They may be meant for
// ceph-csi, so an option that a class could not have is left out and returned. One about encryption is refused.
func ClusterClientOptions(kernel, fuse string) (node NodeOptions, leftOut []error, _ error) {
	for _, list := range []struct {
		field, text string
		patterns    optionPatterns
		into        *[]string
	}{
		{"kernelMountOptions", kernel, kernelClientOptions, &node.KernelMountOptions},
		{"fuseMountOptions", fuse, fuseClientOptions, &node.FuseMountOptions},
	} {
		for _, item := range mountFlagItem.FindAllString(list.text, -1) {
			options, err := parseClientOptions(list.field, item, list.patterns)
			switch {
			case KindOf(err) == "":
				*list.into = append(*list.into, options...)
			case strings.Contains(item, "ms_mode"), strings.Contains(item, "secure"):
				return node, nil, ErrRefused.Errorf("the cluster file's cephFS: %w", err)
			default:
				leftOut = append(leftOut, err)
			}
		}
	}
	return node, leftOut, nil
}
