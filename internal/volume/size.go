package volume

// Limits on the size of a volume, in bytes.
const (
	MiB         = 1 << 20
	DefaultSize = 1 << 30
	MinSize     = MiB
	// MinXFSSize is the least that mkfs.xfs formats.
	MinXFSSize = 300 * MiB
	// MaxSize is the most that an object map covers with 4 MiB objects.
	MaxSize = 1 << 50
)

// SizeRange is a CSI capacity range. Zero leaves a bound open.
type SizeRange struct{ Required, Limit int64 }

// Check refuses a range that makes no sense.
func (r SizeRange) Check() error {
	switch {
	case r.Required < 0 || r.Limit < 0:
		return ErrInvalid.Errorf("capacity_range is %d to %d bytes: neither may be negative", r.Required, r.Limit)
	case r.Limit > 0 && r.Required > r.Limit:
		return ErrInvalid.Errorf("capacity_range: required_bytes (%d) must be at most limit_bytes (%d)",
			r.Required, r.Limit)
	case r.Required > MaxSize:
		return ErrOutOfRange.Errorf("capacity_range: required_bytes is %d: a volume has at most %d (1 PiB)",
			r.Required, int64(MaxSize))
	}
	return nil
}

// Holds reports whether size is in the range.
func (r SizeRange) Holds(size int64) bool {
	return size >= r.Required && (r.Limit == 0 || size <= r.Limit)
}

// Pick returns the smallest whole number of MiB in the range that is at least
// floor. Where nothing is required it comes as close to usual as it may.
func (r SizeRange) Pick(floor, usual int64) (int64, error) {
	if err := r.Check(); err != nil {
		return 0, err
	}
	size := r.Required
	if size == 0 {
		size = usual
		if r.Limit > 0 {
			size = min(usual, r.Limit/MiB*MiB)
		}
	}
	size = (max(size, floor, MinSize) + MiB - 1) / MiB * MiB
	if !r.Holds(size) {
		return 0, ErrOutOfRange.Errorf("capacity_range: limit_bytes is %d, but this volume needs %d: "+
			"sizes are whole MiB, at least that of the source, and at least 300 MiB for XFS", r.Limit, size)
	}
	return size, nil
}
