// Package encryption tests encrypted volumes on a real Ceph, with cryptsetup, librbd and a real Vault.
// With krbd its nodes are guests, which have dm-crypt, and can use either data path.
package encryption

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

const (
	nodeA, nodeB = "node-1", "node-2"
	// The entries of a Secret.
	current, previous, token = "encryptionPassphrase", "previousEncryptionPassphrase", "vaultToken"
	headerSize               = 16 * h.MiB
)

var env *h.Env

func TestMain(m *testing.M) {
	os.Exit(h.Main(m, &env, func(o *lab.Options) {
		o.Nodes, o.ControllerArgs = 2, []string{"--max-clone-depth=2"}
		o.DriverArgs = append(o.DriverArgs, "--kms-file="+kmsFileName)
	}))
}

// kmsFileName is in the folder that the drivers run in.
const kmsFileName = "kms.yaml"

func kmsFile() string { return filepath.Join(filepath.Dir(env.ClusterFile()), kmsFileName) }

func onKernel() bool { return env.Options.Mounter == lab.KRBD }

func files() h.Claim { return h.Claim{}.Encrypted() }

func block() h.Claim { return h.Claim{Size: 16 * h.MiB, Capability: h.Block(h.RWO)}.Encrypted() }

// on returns the volume as a PV that insists on a data path has it. A lab without krbd has only fuse.
func on(v *h.Volume, mounter string) *h.Volume {
	if !onKernel() {
		mounter = lab.Fuse
	}
	variant := *v
	variant.Volume = cloneOf(v)
	variant.VolumeContext["mounter"] = mounter
	return &variant
}

func cloneOf(v *h.Volume) *csi.Volume {
	return &csi.Volume{VolumeId: v.ID(), VolumeContext: maps.Clone(v.GetVolumeContext())}
}

// filled returns a volume that is not in use, and has data in slot 0.
func filled(t *testing.T, claim h.Claim) (*h.Volume, []byte) {
	t.Helper()
	v := env.Create(t, claim)
	pod := v.Attach(nodeA)
	defer pod.Detach()
	return v, pod.Fill(0)
}

// wantData checks slot 0 of a volume that is not in use.
func wantData(v *h.Volume, data []byte) {
	pod := v.Attach(nodeB)
	pod.Want(0, data)
	pod.Detach()
}

func run(t *testing.T, node string, argv ...string) string {
	t.Helper()
	output, err := env.Node(node).Run(h.Context(t), argv...)
	h.Must(t, err)
	return strings.TrimSpace(output)
}

// export returns the image as Ceph stores it.
func export(t *testing.T, image string) []byte {
	t.Helper()
	path := filepath.Join(t.TempDir(), "image")
	env.Run(t, "rbd", "export", "--no-progress", image, path)
	stored, err := os.ReadFile(path)
	h.Must(t, err)
	return stored
}

func wrappedKey(t *testing.T, v *h.Volume) string {
	t.Helper()
	return h.Query[map[string]string](t, env, "sh", "-c", `rbd image-meta list "$0" "$1" | grep . || echo {}`, v.Image())["palisade.rbd.csi/key"]
}

// secretDir returns the flag for a folder that has those entries, given as name and value in turn.
func secretDir(t *testing.T, entries ...string) string {
	t.Helper()
	dir := t.TempDir()
	for entry := range slices.Chunk(entries, 2) {
		h.Must(t, os.WriteFile(filepath.Join(dir, entry[0]), []byte(entry[1]), 0o600))
	}
	return "--secret-dir=" + dir
}

// keys runs a subcommand of "palisade keys", and returns its standard output.
func keys(t *testing.T, arguments ...string) (string, error) {
	argv := slices.Concat([]string{"palisade", "keys"}, arguments, []string{"--kms-file=" + kmsFile()})
	return env.Output(h.Context(t), argv...)
}

func mustKeys(t *testing.T, arguments ...string) string {
	t.Helper()
	output, err := keys(t, arguments...)
	h.Must(t, err)
	return output
}

func wantFailure(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Fatalf("got %v, want an error with %q", err, phrase)
	}
}

// wantNowhere looks in the drivers' logs, and in the state folders and command lines of the nodes.
func wantNowhere(t *testing.T, secrets ...string) {
	t.Helper()
	places := map[string]string{}
	for _, name := range []string{lab.Controller, nodeA, nodeB} {
		log, err := os.ReadFile(env.LogPath(name))
		h.Must(t, err)
		places["the log of "+name] = string(log)
	}
	for _, node := range []string{nodeA, nodeB} {
		places["the disk of "+node] = run(t, node, "find", env.Node(node).StateDir, "-xdev", "-type", "f", "-exec", "cat", "{}", "+")
		places["the processes of "+node] = run(t, node, "sh", "-c", `cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' '`)
		const filters = `for p in /proc/[0-9]*; do ! grep -qx palisade-mapper $p/comm || cat $p/coredump_filter; done 2>/dev/null; true`
		if dumped := run(t, node, "sh", "-c", filters); strings.Trim(dumped, "0\n") != "" {
			t.Errorf("on %s a mapper's core dump would have its memory: %s", node, dumped)
		}
	}
	for place, text := range places {
		for i, secret := range secrets {
			if strings.Contains(text, secret) {
				t.Errorf("secret %d is in %s", i, place)
			}
		}
	}
}
