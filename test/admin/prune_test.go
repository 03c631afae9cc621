package admin_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/proc"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/test/harness"
)

// Each driver logs these at the end of a round, and has its first round when it starts.
const (
	nodeRound       = "looked for fenced mappings that are gone"
	controllerRound = "looked for fences to prune"
)

func ledgerEntry(t *testing.T, client string) (entry state.Fence) {
	t.Helper()
	text := env.Run(t, "rados", "--pool=rbd", "getomapval", "palisade.fences", "lab/"+client, "/dev/stdout")
	text = text[strings.IndexByte(text, '{') : strings.LastIndexByte(text, '}')+1]
	harness.Must(t, json.Unmarshal([]byte(text), &entry))
	return entry
}

func changeEntry(t *testing.T, client string, change func(*state.Fence)) {
	t.Helper()
	entry := ledgerEntry(t, client)
	change(&entry)
	text, err := json.Marshal(entry)
	harness.Must(t, err)
	env.Run(t, "rados", "--pool=rbd", "setomapval", "palisade.fences", "lab/"+client, string(text))
}

// age moves every time of an entry back.
func age(t *testing.T, client string, by time.Duration) {
	t.Helper()
	changeEntry(t, client, func(entry *state.Fence) {
		if entry.Time = entry.Time.Add(-by); !entry.ProofSeen.IsZero() {
			entry.ProofSeen = entry.ProofSeen.Add(-by)
		}
	})
}

// wantKept checks the ledger and the blocklist alike.
func wantKept(t *testing.T, want map[string]bool) {
	t.Helper()
	wantBlocklisted(t, want)
	keys := strings.Fields(env.Run(t, "rados", "--pool=rbd", "listomapkeys", "palisade.fences"))
	for client, wanted := range want {
		if kept := slices.Contains(keys, "lab/"+client); kept != wanted {
			t.Fatalf("%s: in the ledger = %t, want %t", client, kept, wanted)
		}
	}
}

func listedFence(t *testing.T, client string) admin.Fence {
	t.Helper()
	fences := report[admin.Ledger](t, "fences").Fences
	i := slices.IndexFunc(fences, func(f admin.Fence) bool { return string(f.Client) == client })
	if i < 0 {
		t.Fatalf("the ledger lacks %s", client)
	}
	return fences[i]
}

func logOf(driver string) string {
	text, _ := os.ReadFile(env.LogPath(driver)) // empty until the driver starts
	return string(text)
}

// awaitRound starts a driver, and waits for the end of its first round.
func awaitRound(t *testing.T, driver, round string, start func()) {
	t.Helper()
	before := strings.Count(logOf(driver), round)
	start()
	harness.Eventually(t, driver+" to have "+round, func() error {
		if strings.Count(logOf(driver), round) == before {
			return errors.New("it has not")
		}
		return nil
	})
}

func restartPlugin(t *testing.T, node string) {
	t.Helper()
	awaitRound(t, node, nodeRound, func() { env.Break(t, lab.Restart, node) })
}

// pruneOnce runs a controller for one round, by default with the lab's key, and returns its log.
// The round ends before the controller has read any heartbeat, as a first round may.
func pruneOnce(t *testing.T, key lab.Key) string {
	t.Helper()
	driver := lab.Driver{Name: harness.Name("pruner"), Key: key, Args: []string{"--http-address="}}
	harness.Must(t, os.MkdirAll(env.FailpointDir(driver.Name), 0o755))
	_, resume := env.PauseAt(t, driver.Name, "monitor.starting")
	awaitRound(t, driver.Name, controllerRound, func() { harness.Must(t, env.StartDriver(harness.Context(t), driver)) })
	resume()
	harness.Must(t, env.StopDriver(harness.Context(t), driver.Name))
	return logOf(driver.Name)
}

// awaitWord restarts a plugin until it has given its word. Another lab's exiting mapper can leave it in doubt once.
func awaitWord(t *testing.T, client string, restart func()) {
	t.Helper()
	harness.Eventually(t, "the word that "+client+" is gone", func() error {
		restart()
		if entry := ledgerEntry(t, client); entry.Proof != state.TornDown {
			return fmt.Errorf("the entry is %+v", entry)
		}
		return nil
	})
}

func wantNoProof(t *testing.T, client string) {
	t.Helper()
	if entry := ledgerEntry(t, client); entry.Proof != "" || !entry.ProofSeen.IsZero() {
		t.Fatalf("got %+v, want no proof", entry)
	}
}

// keepFencedMappings has a plugin leave its fenced mappings running.
func keepFencedMappings(t *testing.T, node string) {
	t.Helper()
	path := writeFile(t, env.FailpointDir(node), "without.teardown", "")
	t.Cleanup(func() { harness.Must(t, os.Remove(path)) })
}

// extraNode starts a fuse node plugin that a test may stop, and returns the way to start it anew.
func extraNode(t *testing.T) (name string, restart func()) {
	t.Helper()
	driver := lab.Driver{Name: harness.Name("node"), Node: true, Args: []string{"--http-address="}}
	start := func() { awaitRound(t, driver.Name, nodeRound, func() { env.Extra(t, driver) }) }
	start()
	return driver.Name, func() {
		harness.Must(t, env.StopDriver(harness.Context(t), driver.Name))
		start()
	}
}

// stopMapper stops the process of a volume's mapping on an extra node.
func stopMapper(t *testing.T, v *harness.Volume, node string) proc.Process {
	t.Helper()
	mapping := v.Record().Holder(node, v.ID()).Client.Mapping
	entries, err := os.ReadDir("/proc")
	harness.Must(t, err)
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		process, _ := proc.Find(pid)
		if args := process.Args(); len(args) == 3 && args[1] == "mapper" && filepath.Base(args[2]) == mapping {
			harness.Must(t, proc.Freeze(harness.Context(t), process))
			t.Cleanup(func() { harness.Must(t, process.Signal(syscall.SIGCONT)) })
			return process
		}
	}
	t.Fatalf("mapping %s has no mapper", mapping)
	return proc.Process{}
}

// Not in parallel: it reboots a node, and any controller that starts would prune its entries.
func TestFencesPruneThemselves(t *testing.T) {
	first, second, third := blockVolume(t), blockVolume(t), blockVolume(t)
	keepFencedMappings(t, node2)
	pod := first.Attach(node2)
	second.Attach(node2)
	tornDown, rebooted, data := clientOn(first, node2), clientOn(second, node2), pod.Fill(0)
	unconfirmed := first.Record()
	openByHand(t, third)
	release := wayOut(t, third.Publish(node1))
	foreign := release[len(release)-1]
	palisade(t, append(release, "--yes")...).want(0)
	palisade(t, "fence", node2, "--yes").want(0)

	t.Log("the node gives its word for the mapping that it tore down, and not for the one that it still has")
	pod.Detach()
	awaitWord(t, tornDown, func() { restartPlugin(t, node2) })
	for _, client := range []string{tornDown, rebooted, foreign} {
		age(t, client, 30*24*time.Hour) // the day counts from the proof, and not from the fence
	}
	pruneOnce(t, lab.Key{})
	wantNoProof(t, rebooted)
	listed, seen := listedFence(t, tornDown), ledgerEntry(t, tornDown).ProofSeen
	if listed.Proof != "torn-down" || listed.Gone || seen.IsZero() || !listed.PruneAt.Equal(seen.Add(24*time.Hour)) {
		t.Fatalf("got %+v, want it torn down, and pruned a day after %s", listed, seen)
	}
	palisade(t, "fences").want(0, "torn-down", listed.PruneAt.Format(time.RFC3339))

	t.Log("a reboot is a proof too, and nothing is pruned before its day is over")
	age(t, tornDown, 23*time.Hour)
	palisade(t, "fences", "--prune", "--yes").want(0).wantNo(tornDown)
	env.Break(t, lab.Kill, node2)
	env.Break(t, lab.Restart, node2)
	pruneOnce(t, lab.Key{})
	if listed := listedFence(t, rebooted); listed.Proof != "rebooted" || !listed.Gone || listed.PruneAt.IsZero() {
		t.Fatalf("got %+v, want it rebooted, with a time to be pruned", listed)
	}
	wantKept(t, map[string]bool{tornDown: true, rebooted: true, foreign: true})

	t.Log("a key that may not remove entries leaves them, and says so")
	weak, err := env.NewKey(harness.Context(t), harness.Name("weak"), "profile rbd", lab.OSDCaps(lab.Pools()...))
	harness.Must(t, err)
	age(t, tornDown, time.Hour)
	age(t, rebooted, 24*time.Hour)
	if log := pruneOnce(t, weak); !strings.Contains(log, "could not prune") || !strings.Contains(log, "needs the caps") {
		t.Fatalf("the controller logged:\n%s", log)
	}
	wantKept(t, map[string]bool{tornDown: true, rebooted: true})

	t.Log("an entry that is due stays while its volume's record waits for the fence")
	unconfirmed.Revoke(unconfirmed.Epochs("", ""), "a controller died before it confirmed the fence")
	setRecord(t, first, encode(t, unconfirmed))
	if log := pruneOnce(t, lab.Key{}); !strings.Contains(log, "pruned a fence") || !strings.Contains(log, rebooted) {
		t.Fatalf("the controller logged:\n%s", log)
	}
	wantKept(t, map[string]bool{tornDown: true, rebooted: false, foreign: true})

	t.Log("and it is not put back on the blocklist, as another controller may be pruning it")
	for _, client := range []string{tornDown, foreign} {
		env.Run(t, "ceph", "osd", "blocklist", "rm", client)
	}
	harness.Eventually(t, "the foreign client's entry to be put back", func() error {
		if env.Blocklist(t)[foreign] == "" {
			return errors.New("it is missing")
		}
		return nil
	})
	wantBlocklisted(t, map[string]bool{tornDown: false})
	first.Attach(node1).Want(0, data)
	pruneOnce(t, lab.Key{})
	wantKept(t, map[string]bool{tornDown: false, rebooted: false, foreign: true})
	wantNoProof(t, foreign)
}

// Not in parallel, as it restarts a node's plugin.
func TestNoWordWhileARemovedDeviceIsOpen(t *testing.T) {
	v := blockVolume(t)
	pod := v.Attach(node2)
	client := clientOn(v, node2)
	device, _, err := pod.Open(0, os.O_RDONLY)
	harness.Must(t, err)
	harness.Must(t, errors.Join(v.Unpublish(node2), v.Unstage(node2), v.NodeUnpublish(node2, pod.Name)))
	restartPlugin(t, node2)
	wantNoProof(t, client)

	harness.Must(t, device.Close(harness.Context(t)))
	awaitWord(t, client, func() { restartPlugin(t, node2) })
}

func TestNoWordWhileAnythingIsLeftOfTheMapping(t *testing.T) {
	t.Parallel()
	node, restart := extraNode(t)
	keepFencedMappings(t, node)
	v := blockVolume(t)
	harness.Must(t, errors.Join(v.Publish(node), v.Stage(node)))
	client := *v.Record().Holder(node, v.ID()).Client
	address := string(client.Address)
	folder := filepath.Join(env.Node(node).StateDir, "boot-"+client.Boot.ID)
	mapper := stopMapper(t, v, node)
	harness.Must(t, v.Unpublish(node))

	t.Log("its state, its device and its folder are gone, and its mapper is only stopped")
	harness.Must(t, env.StopDriver(harness.Context(t), node))
	harness.Must(t, mapper.Signal(syscall.SIGCONT)) // it must answer for its device to be detached
	mount := filepath.Join(folder, "fuse", client.Mapping, "mnt")
	held, err := os.Open(mount) // so that the unmount does not end the mapper
	harness.Must(t, err)
	defer held.Close()
	harness.Must(t, blockdev.DetachLoop(client.Mapping, harness.Patience))
	harness.Must(t, errors.Join(syscall.Unmount(mount, syscall.MNT_DETACH), os.RemoveAll(folder)))
	harness.Must(t, proc.Freeze(harness.Context(t), mapper))
	restart()
	wantNoProof(t, address)

	t.Log("nor for an entry of the release that recorded no name")
	changeEntry(t, address, func(entry *state.Fence) { entry.Mapping = "" })
	restart()
	wantNoProof(t, address)
	changeEntry(t, address, func(entry *state.Fence) { entry.Mapping = client.Mapping })

	t.Log("the mapper is gone, and a state file is unreadable")
	damaged := writeFile(t, folder, "damaged.json", "{")
	harness.Must(t, proc.Kill(harness.Context(t), mapper))
	restart()
	wantNoProof(t, address)

	harness.Must(t, os.Remove(damaged))
	awaitWord(t, address, restart)
}

// Without its fence, the lock would be refused as a foreign client's. Not in parallel, as it makes an entry due.
func TestAFenceOutlastsItsClientsLock(t *testing.T) {
	v := blockVolume(t)
	env.Run(t, "rbd", "lock", "add", v.Image(), "left-over")
	client := v.Locks()[0].Address
	env.Run(t, "ceph", "osd", "blocklist", "add", client, "100000000")
	entry, err := json.Marshal(state.Fence{
		Target: record.Target{Client: record.Client{Address: entity.Address(client)}}, Cluster: "lab", VolumeID: v.ID(),
		Proof: state.TornDown, ProofSeen: time.Now().Add(-25 * time.Hour),
	})
	harness.Must(t, err)
	env.Run(t, "rados", "--pool=rbd", "setomapval", "palisade.fences", "lab/"+client, string(entry))

	pruneOnce(t, lab.Key{})
	palisade(t, "fences", "--prune", "--yes").want(0).wantNo(client)
	harness.Must(t, v.Publish(node1))
	palisade(t, "fences", "--prune", "--yes").want(0, client, "over a day ago")
	wantKept(t, map[string]bool{client: false})
}
