package filesystem

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/host/exec"
)

// A volume can move to any node, so a new filesystem gets only features that Linux 5.10 can mount for writing.
// Each release of mkfs turns on more. So the lists below say what is allowed, and not what is known to be too new.

// ext4Features replaces the list in mke2fs.conf. A class's -O comes after it, and so edits it.
const ext4Features = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg," +
	"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"

// xfsFeatures are the switches of mkfs.xfs that are left at their defaults.
var xfsFeatures = []string{
	"crc", "finobt", "rmapbt", "reflink", "inobtcount", "bigtime", "projid32bit", "sparse", "lazy-count", "ftype",
}

// xfsNeeds holds the feature that mkfs.xfs must turn on along with another.
var xfsNeeds = map[string]string{"parent": "exchange", "metadir": "exchange"}

var (
	// In the usage of mkfs.xfs, a flag and its options look like "[-i size=num,sparse=0|1]".
	// The flags -p and -r are left out: they are about files to copy in, and about another device.
	xfsUsageFlag   = regexp.MustCompile(`\[(-[dilmn]) ([^\]]*)\]`)
	xfsUsageSwitch = regexp.MustCompile(`([a-z0-9_-]+)=0\|1(?:,|\s|$)`)
)

// newerXFSFeaturesOff returns the arguments that turn off every other feature of this node's mkfs.xfs, but those
// that the class names. It asks mkfs.xfs, which refuses an option that it does not know or that is given twice.
func newerXFSFeaturesOff(classArguments []string) ([]string, error) {
	usage, err := exec.Output("mkfs.xfs")
	if !strings.Contains(usage, "crc=0|1") {
		return nil, fmt.Errorf("mkfs.xfs did not list its features: %w", err)
	}
	chosen := xfsOptions(classArguments)
	for feature, needed := range xfsNeeds {
		if value, given := chosen[feature]; given && value != "0" {
			chosen[needed] = "1"
		}
	}
	var arguments []string
	for _, flag := range xfsUsageFlag.FindAllStringSubmatch(usage, -1) {
		for _, option := range xfsUsageSwitch.FindAllStringSubmatch(flag[2], -1) {
			if _, given := chosen[option[1]]; !given && !slices.Contains(xfsFeatures, option[1]) {
				arguments = append(arguments, flag[1], option[1]+"=0")
			}
		}
	}
	return arguments, nil
}

// xfsOptions returns the options in arguments such as "-i", "size=512,sparse" or "-mcrc=1", by name.
func xfsOptions(arguments []string) map[string]string {
	options := map[string]string{}
	for i, argument := range arguments {
		if i > 0 && arguments[i-1] == "-L" { // a label
			continue
		}
		if strings.HasPrefix(argument, "-") {
			argument = argument[2:]
		}
		for option := range strings.SplitSeq(argument, ",") {
			name, value, _ := strings.Cut(option, "=")
			options[name] = value
		}
	}
	return options
}

// xfsKernelFor explains a superblock's incompatible features, as a class or an earlier mkfs may have set them.
func xfsKernelFor(incompatible uint32) string {
	const nrext64, exchange, parent, metadir = 0x20, 0x40, 0x80, 0x100
	switch {
	case incompatible&metadir != 0:
		return "metadir, which needs Linux 6.13"
	case incompatible&(exchange|parent) != 0:
		return "exchange or parent, which need Linux 6.10"
	case incompatible&nrext64 != 0:
		return "nrext64, which needs Linux 5.19"
	}
	return ""
}
