package volume

import (
	"fmt"
	"strconv"
)

// The alerts in the chart have the same two limits.
const (
	fillingPercent = 80
	// overcommitFactor is how many times its size a pool may promise. Few volumes ever fill up, so more than once is usual.
	overcommitFactor = 3
)

// PoolRoom is how full a pool is, in bytes of data and so without its replicas.
type PoolRoom struct {
	Cluster string `json:"cluster"`
	Name    string `json:"name"`
	// Stored is all that the pool holds, whoever wrote it. Available is within its quota.
	Stored    int64 `json:"stored"`
	Available int64 `json:"available"`
	// Claimed is the sum of the sizes of the driver's volumes that keep their data there.
	Claimed int64 `json:"claimed"`
}

// Size is what the pool can hold, as long as the other pools on its disks stay as they are.
func (p PoolRoom) Size() int64 { return p.Stored + p.Available }

// PercentFull is rounded down.
func (p PoolRoom) PercentFull() int {
	if p.Available == 0 {
		return 100
	}
	return int(100 * float64(p.Stored) / float64(p.Size()))
}

// Filling reports whether it is time to make room.
func (p PoolRoom) Filling() bool { return p.PercentFull() >= fillingPercent }

// Overcommitted reports whether the claims far exceed the pool.
func (p PoolRoom) Overcommitted() bool { return p.Claimed/overcommitFactor > p.Size() }

// RoughSize prints bytes in Kubernetes' units, to about three digits.
func RoughSize(bytes int64) string {
	value, unit := float64(bytes), ""
	for _, next := range []string{"Ki", "Mi", "Gi", "Ti", "Pi", "Ei"} {
		if value < 1024 {
			break
		}
		value, unit = value/1024, next
	}
	if value >= 99.5 {
		return fmt.Sprintf("%.0f%s", value, unit)
	}
	return strconv.FormatFloat(value, 'g', 3, 64) + unit
}
