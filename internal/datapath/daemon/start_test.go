package daemon

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestAMappersReport(t *testing.T) {
	for sent, want := range map[string]struct {
		kind volume.Kind
		text string
	}{
		`{"address":"10.0.0.1:0/1"}`:             {"", "10.0.0.1:0/1"},
		`{"kind":"not found","error":"no pool"}`: {volume.ErrNotFound, "no pool"},
		``:                                       {"", "the mapper died"},
	} {
		reports, mapper, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		_, writeErr := mapper.WriteString(sent)
		orders, createErr := os.Create(t.TempDir() + "/orders")
		if err := errors.Join(writeErr, createErr, mapper.Close()); err != nil {
			t.Fatal(err)
		}
		m := &Starting{
			dir: Dir(t.TempDir()), orders: orders, reports: reports, decoder: json.NewDecoder(reports),
		}
		address, err := Exchange(m, true)
		m.Close()
		got := string(address)
		if err != nil {
			got = err.Error()
		}
		if volume.KindOf(err) != want.kind || !strings.HasPrefix(got, want.text) {
			t.Errorf("%s: got %q, of the kind %q", sent, got, volume.KindOf(err))
		}
	}
}
