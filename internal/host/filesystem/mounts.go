package filesystem

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/volume"
)

var mounter = sync.OnceValue(func() mountutils.Interface { return mountutils.NewWithoutSystemd("") })

// Mount mounts a filesystem. The flags come from volume.ParseMountFlags.
func Mount(device blockdev.Device, path, filesystem string, flags []string, readOnly bool) error {
	superblock, err := ReadSuperblock(device)
	if err != nil {
		return err
	}
	options := slices.Clone(flags)
	switch {
	case filesystem == volume.XFS:
		options = append(options, "nouuid") // a clone has its source's UUID
	case !superblock.Panics:
		// By default ext4 goes on writing to a filesystem that it knows is corrupt.
		// The class's flags come later, and override this.
		options = slices.Insert(options, 0, "errors=remount-ro")
	}
	if readOnly {
		options = append(options, "ro")
	}
	err = mount(device.Path(), path, filesystem, options)
	if err == nil || volume.KindOf(err) != "" {
		return err
	}
	hint := "check the mount flags, and see the node's kernel log"
	if superblock.Needs != "" {
		hint += "; the filesystem has the feature " + superblock.Needs
	}
	return volume.ErrRefused.Errorf("%w (%s)", err, hint)
}

// NeedsReplay reports whether the filesystem on a read-only device was not unmounted cleanly. It asks the kernel,
// which alone can read the log of an XFS. Any other fault is left for Mount to report.
func NeedsReplay(device blockdev.Device, filesystem string) (bool, error) {
	context, err := unix.Fsopen(filesystem, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return false, fmt.Errorf("ask the kernel for %s: %w", filesystem, err)
	}
	defer func() { _ = unix.Close(context) }()
	err = errors.Join(unix.FsconfigSetString(context, "source", device.Path()), unix.FsconfigSetFlag(context, "ro"))
	if filesystem == volume.XFS {
		err = errors.Join(err, unix.FsconfigSetFlag(context, "nouuid"))
	}
	if err != nil {
		return false, fmt.Errorf("look at the journal on %s: %w", device.Path(), err)
	}
	return errors.Is(unix.FsconfigCreate(context), unix.EROFS), nil
}

// Thaw undoes "fsfreeze -f". A frozen filesystem keeps its device open even after it is unmounted.
func Thaw(path string) {
	const thaw = 0xc0045878 // FITHAW
	// It fails for one that is not frozen, and for one that is dead.
	if fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.IoctlSetInt(fd, thaw, 0)
		_ = unix.Close(fd)
	}
}

// Bind shows the file or directory source at target as well.
func Bind(source, target string, flags []string, readOnly bool) error {
	// The other flags belong to the filesystem, which is mounted already.
	ofMount := []string{
		"ro", "nodev", "noexec", "nosuid", "noatime", "nodiratime", "relatime", "strictatime", "nosymfollow",
	}
	options := slices.DeleteFunc(slices.Clone(flags), func(flag string) bool { return !slices.Contains(ofMount, flag) })
	if readOnly {
		options = append(options, "ro")
	}
	if len(options) == 0 { // spares starting mount(8) twice
		if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("bind %s to %s: %w", source, target, err)
		}
		return nil
	}
	return mount(source, target, "", append(options, "bind"))
}

func mount(source, target, filesystem string, options []string) error {
	if err := exec.Need("mount"); err != nil {
		return err
	}
	if err := mounter().MountSensitiveWithoutSystemd(source, target, filesystem, options, nil); err != nil {
		_, output, _ := strings.Cut(err.Error(), "Output:")
		return errors.New(strings.Join(strings.Fields(cmp.Or(output, err.Error())), " "))
	}
	return nil
}

// Unmount unmounts all that is mounted at path, and never looks inside: a fenced filesystem fails even stat.
// With lazy, it does not wait for the mount's users.
func Unmount(path string, lazy bool) error {
	flags := 0
	if lazy {
		flags = unix.MNT_DETACH
	}
	for deadline := time.Now().Add(blockdev.ClosePatience); ; {
		switch err := unix.Unmount(path, flags); {
		case errors.Is(err, unix.EINVAL), errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
			return nil
		case errors.Is(err, unix.EBUSY) && time.Now().Before(deadline):
			time.Sleep(10 * time.Millisecond)
		case errors.Is(err, unix.EBUSY):
			return volume.ErrRefused.Errorf("cannot unmount %s: a process still uses it", path)
		case err != nil:
			return fmt.Errorf("unmount %s: %w", path, err)
		}
	}
}

// DropCopies ends the copies of an unmounted filesystem that other mount namespaces took as they
// were made, and that keep its device open. The kernel does so when the empty folder is removed.
func DropCopies(path string) error {
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return err
	}
	if err := unix.Rmdir(path); err != nil {
		return err
	}
	return unix.Mkdir(path, stat.Mode&^unix.S_IFMT)
}

// Mounts is the mount table at one moment.
type Mounts []*mountinfo.Info

// ReadMounts reads the mount table.
func ReadMounts() (Mounts, error) { return mountinfo.GetMounts(nil) }

// Has reports whether something is mounted at path.
func (m Mounts) Has(path string) bool { return m.at(path) != nil }

// SharesUnder reports whether the mount at path was made on a shared one, which passes it on to its peers.
func (m Mounts) SharesUnder(path string) bool {
	info := m.at(path)
	return info != nil && slices.ContainsFunc(m, func(parent *mountinfo.Info) bool {
		return parent.ID == info.Parent && strings.Contains(parent.Optional, "shared:")
	})
}

// DeviceAt returns the block device whose filesystem is mounted at path, or "".
func (m Mounts) DeviceAt(path string) blockdev.Device {
	if info := m.at(path); info != nil {
		return blockdev.WithNumber(info.Major, info.Minor)
	}
	return ""
}

// Mounted names a mounted filesystem that has no device, for as long as it is mounted anywhere.
type Mounted struct {
	Type  string `json:"type"`
	Major int    `json:"major"`
	Minor int    `json:"minor"`
}

// At returns the filesystem that is mounted at path, or the zero value.
func (m Mounts) At(path string) Mounted {
	if info := m.at(path); info != nil {
		return Mounted{info.FSType, info.Major, info.Minor}
	}
	return Mounted{}
}

// Paths returns where a filesystem, or a folder of it, is mounted.
func (m Mounts) Paths(of Mounted) (paths []string) {
	for _, info := range m {
		if (Mounted{info.FSType, info.Major, info.Minor}) == of {
			paths = append(paths, info.Mountpoint)
		}
	}
	return paths
}

// Of returns the mounts of the filesystem on a device.
func (m Mounts) Of(device blockdev.Device) Mounts {
	number, _ := device.Number()
	return slices.DeleteFunc(slices.Clone(m), func(info *mountinfo.Info) bool {
		return fmt.Sprintf("%d:%d", info.Major, info.Minor) != number
	})
}

// OfNode returns the bind mounts of a device's node.
func (m Mounts) OfNode(device blockdev.Device) Mounts {
	return slices.DeleteFunc(slices.Clone(m), func(info *mountinfo.Info) bool {
		return filepath.Base(info.Root) != string(device) || !device.IsAt(info.Mountpoint)
	})
}

func (m Mounts) at(path string) *mountinfo.Info {
	if parent, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
		path = filepath.Join(parent, filepath.Base(path))
	}
	// A mount point is no link, and a look at a CephFS mount would wait for its MDS.
	if info := m.exactlyAt(path); info != nil {
		return info
	}
	target, _ := filepath.EvalSymlinks(path)
	return m.exactlyAt(target)
}

func (m Mounts) exactlyAt(path string) *mountinfo.Info {
	for _, info := range slices.Backward(m) {
		if info.Mountpoint == path {
			return info
		}
	}
	return nil
}
