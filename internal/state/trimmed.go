package state

import "time"

// trimmedKey is beside the record, so that an older driver leaves it as it is.
const trimmedKey = "trimmed"

// Trimmed returns the time from which the volume's next trim is counted. It is zero if none is stored, or readable.
func (v *Volume) Trimmed() (time.Time, error) {
	stored, err := v.table().Get(trimmedKey)
	at, _ := time.Parse(time.RFC3339Nano, stored)
	return at, err
}

// SetTrimmed stores that time. It fails if the record is gone, and does not bring its object back.
func (v *Volume) SetTrimmed(at time.Time) error {
	return v.table().PutExisting(map[string][]byte{trimmedKey: []byte(at.UTC().Format(time.RFC3339Nano))})
}
