package volume

import "testing"

func TestPoolRoom(t *testing.T) {
	for _, c := range []struct {
		room                   PoolRoom
		percent                int
		filling, overcommitted bool
	}{
		{PoolRoom{Stored: 79, Available: 21, Claimed: 300}, 79, false, false},
		{PoolRoom{Stored: 80, Available: 20, Claimed: 303}, 80, true, true},
		{PoolRoom{}, 100, true, false}, // other pools have taken its disks
	} {
		if r := c.room; r.PercentFull() != c.percent || r.Filling() != c.filling || r.Overcommitted() != c.overcommitted {
			t.Errorf("%+v is %d%% full, filling = %t, overcommitted = %t", r, r.PercentFull(), r.Filling(), r.Overcommitted())
		}
	}
}

func TestRoughSize(t *testing.T) {
	for bytes, want := range map[int64]string{
		0: "0", 1023: "1023", 4 * MiB: "4Mi", 1536 * MiB: "1.5Gi", 1000 * MiB: "1000Mi", 48_123 * MiB: "47Gi", 10 << 40: "10Ti",
	} {
		if got := RoughSize(bytes); got != want {
			t.Errorf("%d bytes are %s, want %s", bytes, got, want)
		}
	}
}
