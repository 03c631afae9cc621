package volume_test

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func randomText(random *rand.Rand, alphabet string, length int) string {
	text := make([]byte, length)
	for i := range text {
		text[i] = alphabet[random.IntN(len(alphabet))]
	}
	return string(text)
}

func TestEveryAllowedPlaceFitsInAnID(t *testing.T) {
	const letters, hex, longestImageID = "azAZ09_", "0123456789abcdef", 16
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		cluster := 1 + random.IntN(volume.MaxPlaceLength)
		id := volume.ID{Image: randomText(random, hex, longestImageID), Place: volume.Place{
			Cluster: randomText(random, letters, cluster), Pool: math.MaxInt32 >> random.IntN(32),
			Namespace: randomText(random, letters, volume.MaxPlaceLength-cluster),
		}}
		if got, err := volume.ParseID(id.String()); err != nil || got != id {
			t.Fatalf("%s reads back as %s, %v", id, got, err)
		}
		snapshot := volume.SnapshotID{Volume: id, Token: volume.NewToken()}
		if got, err := volume.ParseSnapshotID(snapshot.String()); err != nil || got != snapshot {
			t.Fatalf("%s reads back as %s, %v", snapshot, got, err)
		}
	}
}

func TestInputPastItsLimitGetsAShortRefusal(t *testing.T) {
	huge := strings.Repeat("a", 4<<20)
	_, idErr := volume.ParseID("v1:" + huge[:volume.MaxIDLength] + ":1::ab")
	_, snapshotErr := volume.ParseSnapshotID("s1:lab:1::ab:" + huge)
	_, valueErr := volume.ParseClass(map[string]string{"pool": "rbd", "mkfsOptions": huge[:volume.MaxParameterLength+1]})
	_, keyErr := volume.ParseClass(map[string]string{huge: "1"})
	_, claimErr := volume.ParseClass(map[string]string{"pool": "rbd", "csi.storage.k8s.io/pvc/name": huge})
	for name, err := range map[string]error{
		"volume id": idErr, "snapshot id": snapshotErr, "parameter": valueErr, "parameter name": keyErr, "claim name": claimErr,
		"name": volume.CheckName(huge[:volume.MaxNameLength+1]),
	} {
		if volume.KindOf(err) == "" || len(err.Error()) > 1000 {
			t.Errorf("%s: got %.1200v", name, err)
		}
	}
}

// Names become keys of Ceph's tables by way of C strings, which end at a NUL.
func TestNameWithNULIsRefused(t *testing.T) {
	if err := volume.CheckName("snapshot\x00-2"); volume.KindOf(err) != volume.ErrInvalid {
		t.Fatalf("got %v", err)
	}
}

// An image must have one id only, or it could be published twice under two.
func FuzzParseID(f *testing.F) {
	for _, text := range []string{"v1:lab:2::10226b8b4567", "v1:lab:02::ab", "v1:lab:+2:ns:ab", "s1:lab:2:ns:ab:0123456789ab", "v1::::", "f1:lab:4:csi:ab", "rs1:lab:4:csi:ab:cd", ""} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		id, idErr := volume.ParseID(text)
		snapshot, snapshotErr := volume.ParseSnapshotID(text)
		switch {
		case idErr == nil && id.String() != text, snapshotErr == nil && snapshot.String() != text:
			t.Fatalf("%q reads as %s or %s", text, id, snapshot)
		case (idErr == nil || snapshotErr == nil) && (len(text) > volume.MaxIDLength || strings.ContainsAny(text, " ,/=\n\x00")):
			t.Fatalf("%q is accepted", text)
		case idErr != nil && volume.KindOf(idErr) != volume.ErrNotFound:
			t.Fatal(idErr)
		}
	})
}

func FuzzCephName(f *testing.F) {
	f.Add("", "pvc-1f0c")
	f.Add("k8s-", strings.Repeat("é/@ ", 100))
	f.Add("", "-.")
	f.Fuzz(func(t *testing.T, prefix, name string) {
		if got := volume.CephName(prefix, name); !volume.IsWord(got) || len(got) > 90 || got == volume.CephName(prefix, name+"'") {
			t.Fatalf("%q and %q give %q", prefix, name, got)
		}
	})
}

// Whatever a class accepts must be safe in the kernel's map line and on mkfs's command line.
func FuzzParseClass(f *testing.F) {
	for name, value := range map[string]string{
		"mapOptions": "krbd:exclusive,queue_depth=8;nbd:x", "mkfsOptions": "-m 0 -Enodiscard", "retainFor": "7d", "dataPool": "ec",
		"imageFeatures": "layering, fast-diff", "objectSize": "4096", "pinTo": "zone", "unmapOptions": "force", "pol": "rbd",
		"topologyConstrainedPools": `[{"poolName":"a","dataPool":"b","domainSegments":[{"domainLabel":"zone","value":"a"}]}]`,
	} {
		f.Add(name, value)
	}
	f.Fuzz(func(t *testing.T, name, value string) {
		class, err := volume.ParseClass(map[string]string{"pool": "rbd", name: value})
		if err != nil {
			if volume.KindOf(err) != volume.ErrInvalid {
				t.Fatal(err)
			}
			return
		}
		words := append([]string{class.ClusterID, class.Pool, class.DataPool, class.NamePrefix}, class.Features...)
		for _, placement := range class.ConstrainedPools {
			words = append(words, placement.Pool, placement.DataPool)
		}
		for _, option := range class.Node.MapOptions {
			words = append(words, strings.SplitN(option, "=", 2)...)
		}
		for _, word := range words {
			if word != "" && !volume.IsWord(word) {
				t.Fatalf("%s: %q lets %q through", name, value, word)
			}
		}
		if strings.ContainsAny(class.Node.MkfsOptions, "/\n\x00") || class.RetainFor < 0 {
			t.Fatalf("%s: %q gives %+v", name, value, class)
		}
	})
}
