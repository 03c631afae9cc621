package blockdev

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// IO is what a device has done. The kernel keeps a loop device's counts from one user to the next.
type IO struct{ Read, Write, Discard Requests }

// Requests sums up the ended requests of one kind.
type Requests struct {
	Count, Bytes uint64
	Waited       time.Duration
}

// IO returns the device's counts. It does no I/O, so it cannot hang.
func (d Device) IO() (IO, error) {
	text, err := d.attribute("stat")
	if err != nil {
		return IO{}, err
	}
	return parseIO(text)
}

func parseIO(stat string) (IO, error) {
	// Each kind has four fields from here: requests, merges, sectors and milliseconds.
	const reads, writes, discards = 0, 4, 11
	var fields []uint64
	for field := range strings.FieldsSeq(stat) {
		number, _ := strconv.ParseUint(field, 10, 64)
		fields = append(fields, number)
	}
	if len(fields) < discards+4 {
		return IO{}, fmt.Errorf("a device's stat file has only %d fields", len(fields))
	}
	from := func(i int) Requests {
		return Requests{Count: fields[i], Bytes: fields[i+2] * 512, Waited: time.Duration(fields[i+3]) * time.Millisecond}
	}
	return IO{Read: from(reads), Write: from(writes), Discard: from(discards)}, nil
}
