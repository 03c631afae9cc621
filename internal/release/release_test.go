package release

import (
	"os"
	"regexp"
	"testing"
)

func TestTheChartAndTheChangelogHaveTheVersion(t *testing.T) {
	for _, place := range []struct{ file, pattern string }{
		{"deploy/chart/Chart.yaml", `(?m)^version: (\S+)`},
		{"deploy/chart/Chart.yaml", `(?m)^appVersion: (\S+)`},
		{"CHANGELOG.md", `(?m)^## (\S+)`},
	} {
		text, err := os.ReadFile("../../" + place.file)
		if match := regexp.MustCompile(place.pattern).FindSubmatch(text); match == nil || string(match[1]) != Version {
			t.Errorf("%s has %q for %s, want %s (%v)", place.file, match, place.pattern, Version, err)
		}
	}
}
