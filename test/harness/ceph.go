package harness

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Run runs ceph, rbd, rados or palisade as the admin, and returns its output.
func (e *Env) Run(t testing.TB, argv ...string) string {
	t.Helper()
	output, err := e.Output(Context(t), argv...)
	Must(t, err)
	return output
}

// Query runs ceph or rbd for JSON, and decodes the first value that it prints.
func Query[T any](t testing.TB, e *Env, argv ...string) (value T) {
	t.Helper()
	Must(t, json.NewDecoder(strings.NewReader(e.Run(t, append(argv, "--format=json")...))).Decode(&value))
	return value
}

// Lock is one line of "rbd lock ls".
type Lock struct{ ID, Locker, Address string }

// Locks returns the image's locks.
func (v *Volume) Locks() []Lock {
	v.t.Helper()
	return Query[[]Lock](v.t, v.env, "rbd", "lock", "ls", v.Image())
}

// Blocklist returns the expiry of each address on Ceph's blocklist, as Ceph prints it.
func (e *Env) Blocklist(t testing.TB) map[string]string {
	t.Helper()
	entries := map[string]string{}
	for line := range strings.Lines(e.Run(t, "ceph", "osd", "blocklist", "ls")) {
		if fields := strings.Fields(line); len(fields) == 2 {
			entries[fields[0]] = fields[1]
		}
	}
	return entries
}

// RecordObject returns the arguments that point rados at the volume's record, and the record's object.
func (v *Volume) RecordObject() (where []string, object string) {
	v.t.Helper()
	id, err := volume.ParseID(v.ID())
	if id.OnCephFS() {
		return []string{"--pool", lab.Filesystem + "-metadata", "--namespace", id.Namespace}, "palisade.volume." + id.Image
	}
	if err != nil { // a handle of ceph-csi's, or a static PV's
		id.Image = Query[struct{ ID string }](v.t, v.env, "rbd", "info", v.Image()).ID
	}
	return []string{"--pool", v.GetVolumeContext()["pool"], "--namespace", id.Namespace}, "palisade.volume." + id.Image
}

// OnRecordObject runs a command of rados on the object that has the volume's record.
func (v *Volume) OnRecordObject(verb string, args ...string) string {
	v.t.Helper()
	where, object := v.RecordObject()
	return v.env.Run(v.t, slices.Concat([]string{"rados"}, where, []string{verb, object}, args)...)
}

// Record reads the volume's record with rados.
func (v *Volume) Record() *record.Record {
	v.t.Helper()
	output := v.OnRecordObject("getomapval", "record", "/dev/stdout")
	rec, err := record.Decode(output[strings.IndexByte(output, '{') : strings.LastIndexByte(output, '}')+1])
	Must(v.t, err)
	return rec
}

// CephConfig returns the configuration of the admin's client. Connect with it inside Do.
func (e *Env) CephConfig() ceph.Config {
	return ceph.Config{ClusterFile: e.ClusterFile(), CredentialsDir: e.CredentialsDir(lab.ClientHost), StatePool: "rbd"}
}

// Subvolumes lists the names that "ceph fs subvolume ls" shows in any group.
func (e *Env) Subvolumes(t testing.TB) (names []string) {
	t.Helper()
	for _, group := range Query[[]struct{ Name string }](t, e, "ceph", "fs", "subvolumegroup", "ls", lab.Filesystem) {
		for _, each := range Query[[]struct{ Name string }](t, e, "ceph", "fs", "subvolume", "ls", lab.Filesystem, group.Name) {
			names = append(names, each.Name)
		}
	}
	return names
}
