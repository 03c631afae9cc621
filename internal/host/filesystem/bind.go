package filesystem

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

var (
	mountAttributes = map[string]uint64{
		"ro": unix.MOUNT_ATTR_RDONLY, "nodev": unix.MOUNT_ATTR_NODEV, "noexec": unix.MOUNT_ATTR_NOEXEC,
		"nosuid": unix.MOUNT_ATTR_NOSUID, "nodiratime": unix.MOUNT_ATTR_NODIRATIME,
		"nosymfollow": unix.MOUNT_ATTR_NOSYMFOLLOW,
	}
	// Of these a mount has one.
	atimeAttributes = map[string]uint64{
		"noatime": unix.MOUNT_ATTR_NOATIME, "relatime": unix.MOUNT_ATTR_RELATIME,
		"strictatime": unix.MOUNT_ATTR_STRICTATIME,
	}
)

// BindWithOwnFlags is Bind for flags that the source lacks. Bind sets them on a mount that is already in place, which
// other mount namespaces do not see, and so no pod would. Before Linux 5.12 there is no other way.
func BindWithOwnFlags(source, target string, flags []string, readOnly bool) error {
	var attributes unix.MountAttr
	for _, flag := range flags {
		attributes.Attr_set |= mountAttributes[flag]
		if atime, found := atimeAttributes[flag]; found {
			attributes.Attr_clr = unix.MOUNT_ATTR__ATIME
			attributes.Attr_set = attributes.Attr_set&^unix.MOUNT_ATTR__ATIME | atime
		}
	}
	if readOnly {
		attributes.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	switch err := bindWithAttributes(source, target, &attributes); {
	case errors.Is(err, unix.ENOSYS):
		return Bind(source, target, flags, readOnly)
	case err != nil:
		return fmt.Errorf("bind %s to %s: %w", source, target, err)
	}
	return nil
}

func bindWithAttributes(source, target string, attributes *unix.MountAttr) error {
	detached, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(detached) }()
	if err := unix.MountSetattr(detached, "", unix.AT_EMPTY_PATH, attributes); err != nil {
		return err
	}
	return unix.MoveMount(detached, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}
