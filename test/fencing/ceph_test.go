package fencing

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ceph/go-ceph/rados"
	"github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/test/harness"
)

// This file looks at Ceph as its admin, through none of the driver's code.

func connect() (*rados.Conn, error) {
	conn, err := rados.NewConn()
	if err != nil {
		return nil, err
	}
	return conn, env.Do(func() error { return errors.Join(conn.ReadConfigFile(env.CephConf()), conn.Connect()) })
}

var admin = sync.OnceValues(connect)

func adminConn(t testing.TB) *rados.Conn {
	t.Helper()
	conn, err := admin()
	harness.Must(t, err)
	return conn
}

func openPool(t testing.TB, conn *rados.Conn, name string) *rados.IOContext {
	t.Helper()
	pool, err := conn.OpenIOContext(name)
	harness.Must(t, err)
	t.Cleanup(pool.Destroy)
	return pool
}

func poolOf(t testing.TB, v *harness.Volume) *rados.IOContext {
	t.Helper()
	return openPool(t, adminConn(t), v.GetVolumeContext()["pool"])
}

func monCommand(t testing.TB, command map[string]string) []byte {
	t.Helper()
	request, err := json.Marshal(command)
	harness.Must(t, err)
	output, _, err := adminConn(t).MonCommand(request)
	harness.Must(t, err)
	return output
}

// listedFor returns how much longer a client is on the blocklist, or 0.
func listedFor(t testing.TB, client string) time.Duration {
	t.Helper()
	for line := range strings.Lines(string(monCommand(t, map[string]string{"prefix": "osd blocklist ls"}))) {
		address, expiry, _ := strings.Cut(strings.TrimSpace(line), " ")
		if strings.HasSuffix(address, "/0") && !strings.Contains(address, env.Address(lab.CephHost).String()+":") {
			t.Fatalf("a whole host is on the blocklist: %s", line)
		}
		if address == client {
			until, err := time.Parse("2006-01-02T15:04:05.999999Z0700", expiry)
			harness.Must(t, err)
			return time.Until(until)
		}
	}
	return 0
}

// blockForAnHour lists a client as Ceph's own lock break does, and returns once the OSD knows.
func blockForAnHour(t testing.TB, client string) {
	t.Helper()
	monCommand(t, map[string]string{"prefix": "osd blocklist", "blocklistop": "add", "addr": client})
	if left := listedFor(t, client); left <= 0 || left > time.Hour {
		t.Fatalf("%s is listed for %s, want an hour", client, left)
	}
	harness.Must(t, adminConn(t).WaitForLatestOSDMap())
	_, err := openPool(t, adminConn(t), "rbd").Stat("palisade.nodes")
	harness.Must(t, err)
}

const years = 5 * 365 * 24 * time.Hour

// wantFenced checks that a client is blocklisted for years, and has no lock.
func wantFenced(t testing.TB, v *harness.Volume, client string) {
	t.Helper()
	if left := listedFor(t, client); left < years {
		t.Fatalf("client %s is on the blocklist for %s, want years", client, left)
	}
	for _, lock := range locksOf(t, v) {
		if lock.Address == client {
			t.Fatalf("the fenced client still has its lock: %+v", lock)
		}
	}
}

func wantNotFenced(t testing.TB, client string) {
	t.Helper()
	if left := listedFor(t, client); left != 0 {
		t.Fatalf("client %s is on the blocklist for %s, want it unlisted", client, left)
	}
}

func onHost(client, host string) bool {
	return strings.HasPrefix(client, env.Address(host).String()+":")
}

func headerOf(v *harness.Volume) string {
	_, rec := v.RecordObject()
	return strings.Replace(rec, "palisade.volume.", "rbd_header.", 1)
}

// locksOf returns what "rbd lock ls" prints, without the cost of starting it.
func locksOf(t testing.TB, v *harness.Volume) (locks []harness.Lock) {
	t.Helper()
	lock, err := poolOf(t, v).ListLockers(headerOf(v), "rbd_lock")
	harness.Must(t, err)
	for i, locker := range lock.Clients {
		locks = append(locks, harness.Lock{ID: lock.Cookies[i], Locker: locker, Address: strings.TrimPrefix(lock.Addrs[i], "v1:")})
	}
	return locks
}

// lockHolder checks that the image has one lock, of that host, and returns its client.
func lockHolder(t testing.TB, v *harness.Volume, host string) string {
	t.Helper()
	locks := locksOf(t, v)
	if len(locks) != 1 || !onHost(locks[0].Address, host) {
		t.Fatalf("%s has the locks %+v, want one, of %s", v.Image(), locks, host)
	}
	return locks[0].Address
}

func wantNoLock(t testing.TB, v *harness.Volume) {
	t.Helper()
	if locks := locksOf(t, v); len(locks) != 0 {
		t.Fatalf("%s has the locks %+v, want none", v.Image(), locks)
	}
}

// withImage opens the image read-only, which leaves no watch.
func withImage(t testing.TB, v *harness.Volume, look func(*rbd.Image)) {
	t.Helper()
	image, err := rbd.OpenImageReadOnly(poolOf(t, v), v.GetVolumeContext()["imageName"], rbd.NoSnapshot)
	harness.Must(t, err)
	defer func() { harness.Must(t, image.Close()) }()
	look(image)
}

func watches(t testing.TB, v *harness.Volume, client string) (found bool) {
	t.Helper()
	withImage(t, v, func(image *rbd.Image) {
		watchers, err := image.ListWatchers()
		harness.Must(t, err)
		for _, watcher := range watchers {
			found = found || watcher.Addr == client
		}
	})
	return found
}

func isEncrypted(v *harness.Volume) bool { return v.GetVolumeContext()["encrypted"] == "true" }

// decrypt has an open image show what a pod sees.
func decrypt(t testing.TB, v *harness.Volume, image *rbd.Image) {
	t.Helper()
	if !isEncrypted(v) {
		return
	}
	dir := t.TempDir()
	harness.Must(t, os.WriteFile(filepath.Join(dir, volume.PassphraseEntry), []byte(harness.Passphrase), 0o600))
	key := env.Run(t, "sh", "-c", `palisade keys export "$0" --secret-dir "$1" 2>/dev/null`, v.ID(), dir)
	harness.Must(t, image.EncryptionLoad(rbd.EncryptionOptionsLUKS2{Passphrase: []byte(key)}))
}

func readImage(t testing.TB, v *harness.Volume, offset int64, size int) []byte {
	t.Helper()
	data := make([]byte, size)
	withImage(t, v, func(image *rbd.Image) {
		decrypt(t, v, image)
		_, err := image.ReadAt(data, offset)
		harness.Must(t, err)
	})
	return data
}

// writeImage writes to a volume that no node has.
func writeImage(t testing.TB, v *harness.Volume, offset int64, data []byte) {
	t.Helper()
	if isEncrypted(v) && v.Record().Content != volume.Used { // only a node makes a header
		v.Attach(steadyA).Detach()
	}
	image, err := rbd.OpenImage(poolOf(t, v), v.GetVolumeContext()["imageName"], rbd.NoSnapshot)
	harness.Must(t, err)
	decrypt(t, v, image)
	_, err = image.WriteAt(data, offset)
	harness.Must(t, errors.Join(err, image.Close()))
}

// checksum covers every byte of the image that follows any LUKS header.
func checksum(t testing.TB, v *harness.Volume) uint32 {
	t.Helper()
	sum, buffer := crc32.NewIEEE(), make([]byte, 4*harness.MiB)
	var header int64
	if isEncrypted(v) {
		header = volume.LUKSHeaderSize
	}
	withImage(t, v, func(image *rbd.Image) {
		for offset := int64(0); offset < v.GetCapacityBytes(); offset += int64(len(buffer)) {
			_, err := image.ReadAt(buffer, header+offset)
			harness.Must(t, err)
			_, _ = sum.Write(buffer)
		}
	})
	return sum.Sum32()
}

func wantChecksum(t testing.TB, v *harness.Volume, want uint32) {
	t.Helper()
	if checksum(t, v) != want {
		t.Fatalf("something has written to %s", v.Image())
	}
}

func omapOf(t testing.TB, pool *rados.IOContext, object string) map[string][]byte {
	t.Helper()
	entries, err := pool.GetAllOmapValues(object, "", "", 1000)
	harness.Must(t, err)
	return entries
}

func storedRecord(t testing.TB, v *harness.Volume) []byte {
	t.Helper()
	_, object := v.RecordObject()
	return omapOf(t, poolOf(t, v), object)["record"]
}

func storeRecord(t testing.TB, v *harness.Volume, rec []byte) {
	t.Helper()
	_, object := v.RecordObject()
	harness.Must(t, poolOf(t, v).SetOmap(object, map[string][]byte{"record": rec}))
}

func recordOf(t testing.TB, v *harness.Volume) (rec record.Record) {
	t.Helper()
	harness.Must(t, json.Unmarshal(storedRecord(t, v), &rec))
	return rec
}

// wantHolders checks the record's holders, each given as NODE:STATE.
func wantHolders(t testing.TB, v *harness.Volume, want ...string) {
	t.Helper()
	var got []string
	for _, holder := range recordOf(t, v).Holders {
		got = append(got, fmt.Sprintf("%s:%s", holder.Node, holder.State))
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("%s has the holders %v, want %v", v.Image(), got, want)
	}
}

// recordedClient returns the client that the record has for a node, or "".
func recordedClient(t testing.TB, v *harness.Volume, node string) string {
	t.Helper()
	for _, holder := range recordOf(t, v).Holders {
		if holder.Node == node && holder.Client != nil {
			return string(holder.Client.Address)
		}
	}
	return ""
}

func wantInLedger(t testing.TB, v *harness.Volume, client, node string) {
	t.Helper()
	entry := omapOf(t, openPool(t, adminConn(t), "rbd"), "palisade.fences")[lab.ClusterID+"/"+client]
	if !bytes.Contains(entry, []byte(v.Image())) || !bytes.Contains(entry, []byte(node)) {
		t.Fatalf("the ledger has %q for %s, want an entry that names %s and %s", entry, client, v.Image(), node)
	}
}

// connectionsOf returns the addresses that a Ceph user is connected from.
func connectionsOf(t testing.TB, user string) (clients []string) {
	t.Helper()
	type session struct {
		Entity  string `json:"entity_name"`
		Address struct {
			Addr  string
			Nonce uint32
		} `json:"socket_addr"`
	}
	for _, s := range harness.Query[[]session](t, env, "ceph", "tell", "mon.0", "sessions") {
		if s.Entity == "client."+user {
			clients = append(clients, fmt.Sprintf("%s/%d", s.Address.Addr, s.Address.Nonce))
		}
	}
	return clients
}
