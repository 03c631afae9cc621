package cephcsi

import (
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestParseHandle(t *testing.T) {
	want := Handle{Cluster: "rook-ceph", Pool: 2, UUID: uuid}
	if got, ok := ParseHandle(handle); !ok || got != want || got.String() != handle {
		t.Errorf("got %+v and %t", got, ok)
	}
	for name, text := range map[string]string{
		"empty":            "",
		"Palisade's":       "v1:ceph:2::1f0c",
		"another version":  "0002" + handle[4:],
		"wrong length":     strings.Replace(handle, "0009", "0008", 1),
		"upper case":       strings.ToUpper(handle),
		"trailing newline": handle + "\n",
		"short uuid":       handle[:len(handle)-1],
		"huge pool":        Handle{Cluster: "c", Pool: 1 << 31, UUID: uuid}.String(),
		"colon in cluster": Handle{Cluster: "a:b", UUID: uuid}.String(),
		"too long":         Handle{Cluster: strings.Repeat("c", volume.MaxIDLength), UUID: uuid}.String(),
	} {
		if got, ok := ParseHandle(text); ok {
			t.Errorf("%s: %q gives %+v", name, text, got)
		}
	}
}

func TestStaticAttributes(t *testing.T) {
	attributes := Attributes{"staticVolume": "true", "clusterID": "c", "pool": "p"}
	got, isStatic, err := attributes.Static("image")
	if got != (Static{Cluster: "c", Pool: "p", Handle: "image"}) || !isStatic || err != nil {
		t.Errorf("got %+v, %t and %v", got, isStatic, err)
	}
	for _, dynamic := range []Attributes{nil, {"staticVolume": "false"}, {"staticVolume": ""}} {
		if _, isStatic, err := dynamic.Static("image"); isStatic || err != nil {
			t.Errorf("%v gives %t and %v", dynamic, isStatic, err)
		}
	}
	for _, bad := range []struct {
		attributes     Attributes
		handle, phrase string
	}{
		{attributes, handle, "needs the name of an image"},
		{attributes, "pool/image", "volumeHandle"},
		{Attributes{"staticVolume": "true"}, "image", "the pool"},
		{Attributes{"staticVolume": "maybe"}, "image", "staticVolume"},
	} {
		_, _, err := bad.attributes.Static(bad.handle)
		wantError(t, err, volume.ErrInvalid, bad.phrase)
	}
}

func TestCheckAttributes(t *testing.T) {
	wantError(t, Attributes{"encrypted": "false", "journalPool": "p"}.Check(handle), "", "")
	wantError(t, Attributes{"encrypted": "true", "encryptionType": "file"}.Check(handle), volume.ErrRefused, "ceph-csi encrypts")
	wantError(t, Attributes{"encrypted": "perhaps"}.Check(handle), volume.ErrInvalid, "encrypted")
	wantError(t, Attributes{}.Check("mig_mons-1"), volume.ErrRefused, "in-tree")
	wantError(t, Attributes{"mapOptions": "read_from_replica=localize"}.Check(handle), volume.ErrInvalid, "read_from")
}

func TestJournalEntries(t *testing.T) {
	parsed, _ := ParseHandle(handle)
	if got := volumeJournal.entryOf(parsed, nil, nil); got.Image != "csi-vol-"+uuid || got.helper() != got.Image+"-temp" {
		t.Errorf("a missing entry gives %+v", got)
	}
	got := volumeJournal.entryOf(parsed, nil, map[string]string{
		"csi.volname": "pvc-1", "csi.imagename": "own", "csi.volume.encryptKMS": "vault", "csi.groupid": "g",
		"csi.journalpool": "not hex",
	})
	if got.Name != "pvc-1" || got.Image != "own" || got.KMS != "vault" || !got.Grouped {
		t.Errorf("got %+v", got)
	}
	_, err := got.directory()
	wantError(t, err, volume.ErrRefused, "no pool id")

	const other = "11111111-2222-3333-4444-555555555555"
	for source, want := range map[string]string{"csi-vol-" + other: strings.Replace(handle, uuid, other, 1), "static": "static"} {
		snapshot := snapshotJournal.entryOf(parsed, nil, map[string]string{"csi.source": source})
		if snapshot.sourceHandle() != want || snapshot.Image != "csi-snap-"+uuid {
			t.Errorf("%+v has the source %s, want %s", snapshot, snapshot.sourceHandle(), want)
		}
	}
}

func TestStaticFolderAttributes(t *testing.T) {
	folder := func(rootPath string) Attributes {
		return Attributes{"staticVolume": "true", "fsName": "myfs", "rootPath": rootPath}
	}
	for written, want := range map[string]string{"/": "/", "/a/b/": "/a/b", "//a/./b": "/a/b"} {
		got, _, err := folder(written).Static("any handle/at all")
		if got.Path != want || got.Filesystem != "myfs" || err != nil {
			t.Errorf("%q gives %+v and %v", written, got, err)
		}
	}
	for _, bad := range []string{"", "a/b", "/a/../b", "/$host", "/a\nb"} {
		_, _, err := folder(bad).Static("handle")
		wantError(t, err, volume.ErrInvalid, "rootPath")
	}
	for _, bad := range []string{handle, "f1:ceph:2:csi:1f0c", "a\x00b"} {
		_, _, err := folder("/a").Static(bad)
		wantError(t, err, volume.ErrInvalid, "volumeHandle")
	}
}
