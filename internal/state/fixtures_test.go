package state

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Each folder in testdata holds what one release wrote to a real Ceph. Add folders, and never change one:
// every later release must open all of it, and know each field, as a field that it drops is lost at its next write.
func TestOpensWhatEarlierReleasesWrote(t *testing.T) {
	paths, err := filepath.Glob("testdata/*/*.json")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no fixtures: %v", err)
	}
	openers := map[string]func(string) error{
		"record": openRecord, "nodes": opener(Nodes), "fences": opener(Ledger), "controllers": opener(Controllers),
		"snapshot": opener(SnapshotNames), "work": opener(Work), "claims": opener(Leases), "groups": opener(Groups),
		"refusals": opener(Refusals), "mark": knowsEachField[ceph.PoolRef], "former": knowsEachField[FormerClone],
		"key": knowsEachField[volume.WrappedKey],
	}
	for _, path := range paths {
		stored, err := os.ReadFile(path)
		if err == nil {
			kind, _, _ := strings.Cut(strings.TrimSuffix(filepath.Base(path), ".json"), "-")
			err = openers[kind](string(stored))
		}
		if err != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func openRecord(stored string) error {
	_, err := record.Decode(stored)
	return errors.Join(err, knowsEachField[record.Record](stored))
}

func opener[T any](table Table[T]) func(string) error {
	return func(stored string) error {
		return errors.Join(table.decode("key", stored).Err, knowsEachField[T](stored))
	}
}

func knowsEachField[T any](stored string) error {
	decoder := json.NewDecoder(strings.NewReader(stored))
	decoder.DisallowUnknownFields()
	return decoder.Decode(new(T))
}
