package admin_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestStatusShowsWhatVolumesUse(t *testing.T) {
	t.Parallel()
	// A ReadWriteMany image has no object map.
	for _, shown := range []*harness.Volume{
		env.Create(t, harness.Claim{Size: 2048 * harness.MiB, Capability: harness.Block(harness.RWO)}),
		env.Create(t, harness.Claim{Size: 2048 * harness.MiB, Capability: harness.Block(harness.RWX)}),
	} {
		pod := shown.Attach(node1)
		for _, slot := range []int{0, 1, 1500} {
			pod.Fill(slot)
		}
		if _, got := measuredStatus(t, shown); *got.Used < 3*64<<10 || *got.Used > 8*harness.MiB {
			t.Errorf("%s has two objects, and is said to use %d bytes", shown.Image(), *got.Used)
		}
		pod.Fill(2) // looking has not taken the writer's lock
		harness.Eventually(t, "who to measure the volume", func() error {
			if strings.Contains(palisade(t, "who", imageName(shown)).want(0, "Used:").stdout, "Used:    ?") {
				return errNotMeasured
			}
			return nil
		})
	}
}

var errNotMeasured = errors.New("its use is left out")

// measuredStatus returns a status that says what the volume uses, and the volume in it. It may have to ask again,
// as status leaves out what a busy machine cannot measure in time.
func measuredStatus(t *testing.T, v *harness.Volume, args ...string) (status admin.Status, shown admin.Volume) {
	t.Helper()
	harness.Eventually(t, "status to measure "+v.Image(), func() error {
		status = report[admin.Status](t, append([]string{"status"}, args...)...)
		shown = status.Volumes[slices.IndexFunc(status.Volumes, func(each admin.Volume) bool { return each.ID == v.ID() })]
		if shown.Used == nil {
			return errNotMeasured
		}
		return nil
	})
	return status, shown
}

// Not in parallel: the doctor needs every record to be sound.
func TestAPoolThatIsFillingAndOvercommitted(t *testing.T) {
	const pool, quota = "rbd-b", 16 * harness.MiB
	blockVolume(t) // the controller now has figures from before the quota
	env.Run(t, "ceph", "osd", "pool", "set-quota", pool, "max_bytes", fmt.Sprint(quota))
	t.Cleanup(func() { env.Run(t, "ceph", "osd", "pool", "set-quota", pool, "max_bytes", "0") })
	claim := claimed("roomy")
	claim.Parameters["dataPool"] = pool
	v := env.Create(t, claim)
	pod := v.Attach(node1)
	for slot := range 14 {
		harness.Must(t, pod.Write(slot, harness.Random(harness.SlotSize)))
	}

	harness.Eventually(t, "the pool to fill", func() error {
		pools := report[admin.Status](t, "status").Pools
		if !slices.ContainsFunc(pools, func(p volume.PoolRoom) bool {
			return p.Name == pool && p.Stored >= 14*harness.MiB && p.Size() == quota && p.Claimed == 64*harness.MiB
		}) {
			return fmt.Errorf("the pools are %+v", pools)
		}
		return nil
	})
	palisade(t, "status").want(0, "87% (filling)", "64Mi (overcommitted)")
	palisade(t, "doctor").want(0, "pool rbd-b is 87% full", "the volumes in pool rbd-b add up to 64Mi, and it can hold 16Mi")

	harness.Must(t, v.Expand(128*harness.MiB))
	harness.Eventually(t, "a warning that the volume is too large", func() error {
		log, err := os.ReadFile(env.LogPath(lab.Controller))
		if want := "(claim shop/roomy) has 128Mi, and pool rbd-b has only"; err == nil && !strings.Contains(string(log), want) {
			return fmt.Errorf("the controller's log lacks %q", want)
		}
		return err
	})
}
