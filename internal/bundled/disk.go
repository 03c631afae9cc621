package bundled

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

const (
	// A BlueStore disk starts with this line, and then one with its OSD's UUID.
	labelStart = "bluestore block device\n"
	uuidLength = 36
	// edgeSize is how much at each end of a disk must be zeroes. Not every use of a disk leaves a signature.
	edgeSize = 1 << 20
)

// labelCopies are where BlueStore repeats its label. It would take an earlier OSD's for that of a finished store.
var labelCopies = []int64{1 << 30, 10 << 30, 100 << 30, 1000 << 30}

// osdOnDisk returns the UUID of the OSD that a disk is labelled for, or "".
func osdOnDisk(device string) string {
	disk, err := os.Open(device)
	if err != nil {
		return ""
	}
	defer func() { _ = disk.Close() }()
	label := make([]byte, len(labelStart)+uuidLength)
	if _, err := io.ReadFull(disk, label); err != nil || !bytes.HasPrefix(label, []byte(labelStart)) {
		return ""
	}
	return string(label[len(labelStart):])
}

// openEmptyDisk returns a disk, open for this process alone, if it holds nothing but what that OSD has put there.
func openEmptyDisk(ctx context.Context, device, uuid string) (*os.File, error) {
	if info, err := os.Stat(device); err != nil || info.Mode().Type() != os.ModeDevice {
		return nil, fmt.Errorf("%s is not a disk of this node", device)
	}
	disk, err := os.OpenFile(device, os.O_RDWR|os.O_EXCL, 0)
	if errors.Is(err, syscall.EBUSY) {
		return nil, fmt.Errorf("disk %s is in use, so it was left as it is: choose another", device)
	}
	if err != nil || osdOnDisk(device) == uuid {
		return disk, err
	}
	contents, err := contentsOf(ctx, disk)
	if err == nil && contents != "" {
		err = fmt.Errorf("disk %s is not empty, so it was left as it is: it holds %s. Choose another, "+
			`or erase it with "blkdiscard --force --zeroout %[1]s"`, device, contents)
	}
	if err != nil {
		return nil, errors.Join(err, disk.Close())
	}
	return disk, nil
}

// contentsOf says what a disk holds, or returns "".
func contentsOf(ctx context.Context, disk *os.File) (string, error) {
	const nothingFound = 2
	signatures, err := runHere(ctx, "blkid", "--probe", "--output=value", "--match-tag=TYPE", "--match-tag=PTTYPE",
		"--no-part-details", disk.Name())
	if failure, ended := errors.AsType[*exec.ExitError](err); err != nil && (!ended || failure.ExitCode() != nothingFound) {
		return "", err
	}
	if names := strings.Fields(signatures); len(names) > 0 {
		return strings.Join(names, " and "), nil
	}
	size, err := disk.Seek(0, io.SeekEnd)
	if err != nil || size < 2*edgeSize {
		return "", errors.Join(err, fmt.Errorf("disk %s has only %d bytes", disk.Name(), size))
	}
	edge, zeroes := make([]byte, edgeSize), make([]byte, edgeSize)
	for _, offset := range []int64{0, size - edgeSize} {
		if _, err := disk.ReadAt(edge, offset); err != nil {
			return "", err
		}
		if !bytes.Equal(edge, zeroes) {
			return "data of an unknown kind in its first or last MiB", nil
		}
	}
	return "", nil
}

// claimDisk labels an empty disk for an OSD before Ceph writes to it, so that a later try knows it for its own.
func claimDisk(ctx context.Context, device, uuid string) error {
	disk, err := openEmptyDisk(ctx, device, uuid)
	if err != nil {
		return err
	}
	start := make([]byte, edgeSize)
	copy(start, labelStart+uuid+"\n")
	_, err = disk.WriteAt(start, 0)
	size, sizeErr := disk.Seek(0, io.SeekEnd)
	for _, offset := range labelCopies {
		if label := make([]byte, 4096); err == nil && offset+int64(len(label)) <= size {
			_, err = disk.WriteAt(label, offset)
		}
	}
	return errors.Join(err, sizeErr, disk.Sync(), disk.Close())
}
