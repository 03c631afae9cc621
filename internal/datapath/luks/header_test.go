package luks

import (
	"fmt"
	"strings"
	"testing"
)

func TestOnlyAWholeLUKS2HeaderOfTheUsualSizeIsOpened(t *testing.T) {
	const usual = `{"segments": {"0": {"offset": "16777216", "sector_size": 4096}}}`
	for _, test := range []struct{ magic, metadata, want string }{
		{"LUKS\xba\xbe\x00\x02", usual, "4096 <nil>"},
		{"LUKS\xba\xbe\x00\x01", "", "LUKS1"},
		{"", usual, "no whole LUKS2 header"},
		{"LUKS\xba\xbe\x00\x02", usual[:20], "no whole LUKS2 header"},
		{"LUKS\xba\xbe\x00\x02", strings.Replace(usual, "}}}", `}, "1": {}}}`, 1), "no whole LUKS2 header"},
		{"LUKS\xba\xbe\x00\x02", strings.Replace(usual, "16777216", "4194304", 1), "takes 4194304 bytes"},
	} {
		start := make([]byte, 64<<10)
		copy(start, test.magic)
		copy(start[4096:], test.metadata)
		if got := fmt.Sprintln(parseSectorSize(start)); !strings.Contains(got, test.want) {
			t.Errorf("%q with %s gave %s, want %q", test.magic, test.metadata, got, test.want)
		}
	}
}
