// Package luks has cryptsetup write LUKS2 headers, and puts dm-crypt over a device.
package luks

import (
	"bytes"
	"encoding/json"
	"slices"
	"strconv"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/volume"
)

// ErrWrongKey is for a key that no slot of the header takes.
var ErrWrongKey = volume.ErrRefused.Errorf("its LUKS header does not take the key, and is left as it is: "+
	"check %s in its Secret", volume.PassphraseEntry)

// cryptsetup gets the key through a pipe. Its locks would be in this container alone, and it could wait for ever for
// the host's udev.
func cryptsetup(key volume.Passphrase, arguments ...string) error {
	arguments = slices.Concat([]string{"--batch-mode", "--disable-locks", "--disable-keyring"}, arguments)
	return exec.Feed(exec.Input{Text: string(key), Env: []string{"DM_DISABLE_UDEV=1"}}, "cryptsetup", arguments...)
}

// Format writes a new header to a device or file. Guessable is for a key that a person chose, and that so needs a slow
// derivation.
func Format(path string, key volume.Passphrase, guessable bool) error {
	derivation := []string{"--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000"}
	if guessable {
		derivation = []string{"--pbkdf=argon2id", "--pbkdf-memory=32768"}
	}
	// A plain volume has sectors of this size too, and a virtual machine's disk image depends on that.
	const sector = 512
	return cryptsetup(key, append(derivation, "--type=luks2", "--cipher=aes-xts-plain64", "--key-size=512",
		"--hash=sha256", "--sector-size="+strconv.Itoa(sector), "--offset="+strconv.Itoa(volume.LUKSHeaderSize/sector),
		"--luks2-keyslots-size=1M", "--key-file=-", "luksFormat", path)...)
}

// SectorSize reads from a header the size of the sectors that it encrypts. It refuses an image that has none.
func SectorSize(path string) (int, error) {
	start, err := blockdev.ReadStart(path, 64<<10)
	if err != nil {
		return 0, err
	}
	return parseSectorSize(start)
}

func parseSectorSize(start []byte) (int, error) {
	const magic, binaryHeaderSize = "LUKS\xba\xbe\x00", 4096
	var metadata struct {
		Segments map[string]struct {
			SectorSize int   `json:"sector_size"`
			Offset     int64 `json:"offset,string"`
		}
	}
	err := json.NewDecoder(bytes.NewReader(start[binaryHeaderSize:])).Decode(&metadata)
	const advice = "leave it with the driver that encrypted it, or copy its data to a new claim"
	switch data := metadata.Segments["0"]; {
	case bytes.HasPrefix(start, []byte(magic+"\x01")):
		return 0, volume.ErrRefused.Errorf("it has a LUKS1 header, and Palisade opens only LUKS2: %s", advice)
	case !bytes.HasPrefix(start, []byte(magic+"\x02")) || err != nil || len(metadata.Segments) != 1 || data.SectorSize == 0:
		return 0, volume.ErrRefused.Errorf("it has been used, but shows no whole LUKS2 header, " +
			`and Palisade never formats over data: snapshot it, and see "cryptsetup repair"`)
	case data.Offset != volume.LUKSHeaderSize:
		return 0, volume.ErrRefused.Errorf("its LUKS2 header takes %d bytes, and not 16 MiB: %s", data.Offset, advice)
	default:
		return data.SectorSize, nil
	}
}
