package admin

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// People search the runbook for the message in front of them, so a reworded message must be reworded there too.
func TestRunbookQuotesRealMessages(t *testing.T) {
	var source strings.Builder
	err := filepath.WalkDir("../..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		text, err := os.ReadFile(path)
		source.Write(text)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	runbook, err := os.ReadFile("../../docs/runbook.md")
	if err != nil {
		t.Fatal(err)
	}
	joined := regexp.MustCompile("[\"`]\\s*\\+\\s*[\"`]").ReplaceAllString(source.String(), "")
	firstCells := regexp.MustCompile("(?m)^\\| `[^|]*").FindAllString(string(runbook), -1)
	if len(firstCells) == 0 {
		t.Fatal("the runbook quotes no message")
	}
	for _, quote := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(strings.Join(firstCells, ""), -1) {
		if !strings.Contains(joined, quote[1]) {
			t.Errorf("nothing says %q", quote[1])
		}
	}
}
