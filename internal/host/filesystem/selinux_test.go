package filesystem

import (
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
)

// The suites' kernels run without SELinux, so these options are in the form that a kernel with it prints.
func TestADroppedLabelIsRefusedWhereSELinuxIsOn(t *testing.T) {
	for options, accepted := range map[string]bool{
		`rw,context="u:r:t:s0:c1,c2"`:      true,
		`rw`:                               true,
		`rw,seclabel`:                      false,
		`rw,rootcontext=u:r:t:s0,seclabel`: false,
	} {
		line := "90 30 7:1 / /staging rw shared:5 - ext4 /dev/loop1 " + options
		mounts, err := mountinfo.GetMountsFromReader(strings.NewReader(line), nil)
		if err != nil {
			t.Fatal(err)
		}
		err = Mounts(mounts).checkLabelled("/staging", Labels([]string{"noatime", `context="u:r:t:s0:c2,c1"`}))
		if (err == nil) != accepted {
			t.Errorf("%s: got %v", options, err)
		}
	}
}
