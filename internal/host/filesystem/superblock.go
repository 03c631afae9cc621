package filesystem

import (
	"encoding/binary"
	"math"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

const superblockEnd = 4096

// Superblock is what the start of a device says.
type Superblock struct {
	// Filesystem is "" if the device has neither ext4 nor XFS, or a damaged one.
	Filesystem string
	Size       int64
	// Room is the size up to which an unmounted ext4 grows without moving anything.
	Room int64
	// Flagged says that an ext4 is marked as having errors, and not by the kernel.
	// Resize2fs marks it so until it is done.
	Flagged bool
	// Panics says that an ext4 was made to panic the kernel at an error.
	Panics bool
	// Needs names the newest feature of an XFS that Linux 5.10 lacks, and the release that brought it.
	Needs string
}

// ReadSuperblock recognises the filesystem on a device.
func ReadSuperblock(device blockdev.Device) (Superblock, error) {
	start, err := blockdev.ReadStart(device.Path(), superblockEnd)
	if err != nil {
		return Superblock{}, err
	}
	return parseSuperblock(start), nil
}

func parseSuperblock(start []byte) Superblock {
	if string(start[:4]) == "XFSB" {
		blockSize, blocks := binary.BigEndian.Uint32(start[4:]), binary.BigEndian.Uint64(start[8:])
		needs := xfsKernelFor(binary.BigEndian.Uint32(start[216:]))
		return Superblock{Filesystem: volume.XFS, Size: int64(blocks) * int64(blockSize), Needs: needs}
	}
	const magic, hasErrors, hasMetaGroups, has64Bit = 0xef53, 0x2, 0x10, 0x80
	read16 := func(offset int) int64 { return int64(binary.LittleEndian.Uint16(start[1024+offset:])) }
	read32 := func(offset int) int64 { return int64(binary.LittleEndian.Uint32(start[1024+offset:])) }
	if read16(0x38) != magic {
		return Superblock{}
	}
	blocks, blockSize, features, descriptorSize := read32(0x04), int64(1024)<<read32(0x18), read32(0x60), int64(32)
	if features&has64Bit != 0 {
		blocks, descriptorSize = blocks|read32(0x150)<<32, max(descriptorSize, read16(0xfe))
	}
	ext4 := Superblock{Filesystem: volume.Ext4, Size: blocks * blockSize, Room: math.MaxInt64}
	kernelErrors := read32(0x194)
	ext4.Flagged = read16(0x3a)&hasErrors != 0 && kernelErrors == 0
	const panicOnErrors = 3
	ext4.Panics = read16(0x3c) == panicOnErrors
	if features&hasMetaGroups == 0 {
		// The table of group descriptors can grow only into the blocks that were reserved behind it.
		blocksPerGroup, firstBlock, reserved := read32(0x20), read32(0x14), read16(0xce)
		described := max(1, blockSize/descriptorSize*blocksPerGroup)
		ext4.Room = ((blocks-firstBlock+described-1)/described + reserved) * described * blockSize
	}
	return ext4
}

// LagsBehind reports whether the filesystem has yet to grow to a size.
func (s Superblock) LagsBehind(size int64) bool { return size-s.Size >= volume.MiB }
