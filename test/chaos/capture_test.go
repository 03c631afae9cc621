package chaos

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/fencing/record"
)

var captureDir = flag.String("capture", "", "save one record of each shape, and a row of each table, in this folder as a release's fixtures")

// capture looks at what the drivers have stored until the run ends. What it cannot read just then, it passes over.
func (r *run) capture(dir string) {
	saved := map[string]bool{}
	save := func(name string, value []byte) {
		if !saved[name] {
			saved[name] = true
			r.fail(" capture", os.WriteFile(filepath.Join(dir, name+".json"), value, 0o644))
		}
	}
	for r.fail(" capture", os.MkdirAll(dir, 0o755)); r.ctx.Err() == nil; r.sleep(200 * time.Millisecond) {
		for _, t := range r.tenants {
			if rec, err := r.admin.recordOf(t.imageID); err == nil {
				save("record-"+shapeOf(rec), []byte(rec.Stored()))
			}
		}
		for _, table := range []string{"nodes", "fences", "controllers", "snapshot-names", "work", "claims"} {
			if saved[table] {
				continue
			}
			rows, _ := r.admin.table("palisade." + table)
			for _, row := range rows {
				save(table, row)
			}
		}
	}
}

// shapeOf names the rarest thing in a record.
func shapeOf(rec *record.Record) string {
	switch {
	case rec.Phase != record.Ready:
		return string(rec.Phase)
	case len(rec.PendingFences) > 0:
		return "stray"
	case len(rec.Snapshots) > 0:
		return "snapshot-" + string(rec.Snapshots[0].State)
	case len(rec.Intents) > 0:
		return "intent"
	case len(rec.Holders) == 0:
		return "free"
	case rec.Holders[0].Client == nil:
		return "no-client"
	}
	return strings.Join([]string{string(rec.Holders[0].State), string(rec.Content)}, "-")
}
