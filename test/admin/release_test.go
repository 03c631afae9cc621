package admin_test

import (
	"bufio"
	"io"
	"strings"
	"testing"

	"github.com/ceph/go-ceph/rados"
	"github.com/ceph/go-ceph/rbd"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// wayOut returns the arguments of the command that a refusal recommends.
func wayOut(t *testing.T, refusal error) []string {
	t.Helper()
	harness.WantCode(t, refusal, codes.FailedPrecondition, `"palisade release `)
	_, command, _ := strings.Cut(status.Convert(refusal).Message(), `"palisade `)
	return strings.Fields(strings.TrimSuffix(command, `"`))
}

func TestRelease(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	pod := v.Attach(node1)
	client, release := clientOn(v, node1), wayOut(t, v.Publish(node2))

	palisade(t, append(release, "--dry-run", "--yes")...).want(0, client, `node "node-1" is alive`, "nothing was changed")
	palisade(t, release...).want(refused, "--yes")
	call{stdin: "no\n"}.run(t, release...).want(refused, "nothing was changed")
	data := pod.Fill(0)

	call{stdin: "y\n"}.run(t, append(release, "--reason", "it hangs")...).want(0, "Done.", "fenced client="+client+" node=node-1 volume="+v.Image())
	wantFenced(t, pod)
	harness.WantCode(t, v.Publish(node1), codes.FailedPrecondition, "released by", "it hangs")
	palisade(t, release...).want(0, "nothing to do")
	palisade(t, "who", v.ID()).want(0, "released", "it hangs", "was fenced, and any other node can have")
	v.Attach(node2).Want(0, data)
}

func TestReleaseOneOfManyHolders(t *testing.T) {
	t.Parallel()
	v := env.Create(t, harness.Claim{Capability: harness.Block(harness.RWX)})
	first, second := v.Attach(node1), v.Attach(node2)
	palisade(t, "release", v.ID(), "--yes", "--node=node-9").want(notFound, "does not hold")
	palisade(t, "release", v.ID(), "--yes", "--client", clientOn(v, node1)).want(refused, "--node node-1")

	plan := report[admin.Plan](t, "release", v.ID(), "--yes", "--node", node1)
	if len(plan.Steps) != 1 || !plan.Steps[0].Done || plan.Steps[0].Node != node1 {
		t.Fatalf("got the steps %+v, want node-1 released", plan.Steps)
	}
	wantFenced(t, first)
	second.Fill(0)
}

func TestReleaseSparesALaterGrant(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	harness.Must(t, v.Publish(node1))
	cmd := call{}.command(t, "release", v.ID())
	answer, err := cmd.StdinPipe()
	harness.Must(t, err)
	stderr, err := cmd.StderrPipe()
	harness.Must(t, err)
	harness.Must(t, cmd.Start())
	said := bufio.NewReader(stderr)
	_, err = said.ReadString('?')
	harness.Must(t, err)

	harness.Must(t, v.Unpublish(node1))
	pod := v.Attach(node1)
	_, err = io.WriteString(answer, "y\n")
	harness.Must(t, err)
	rest, _ := io.ReadAll(said)
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != refused || !strings.Contains(string(rest), "attached anew") {
		t.Fatalf("release exited with %d and said %q, want a refusal", cmd.ProcessState.ExitCode(), rest)
	}
	pod.Fill(0)
}

func TestReleaseFailsClosedAndFinishesLater(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	pod := v.Attach(node1)
	weak, err := env.NewKey(harness.Context(t), harness.Name("reader"), "allow r", lab.OSDCaps(lab.Pools()...))
	harness.Must(t, err)
	palisade(t, "release", v.ID(), "--yes", "--credentials-dir", credentials(t, weak)).want(denied, "cannot fence", "Not done")
	palisade(t, "who", v.ID()).want(0, "FenceUnconfirmed", "finishes it")

	// The driver's own key will do, as it must for kubectl exec.
	palisade(t, "release", v.ID(), "--yes", "--credentials-dir", env.CredentialsDir(lab.Controller)).want(0, "Done.")
	wantFenced(t, pod)
	if state := v.Record().Holders[0].State; state != record.Released {
		t.Fatalf("the holder is %s, want released", state)
	}
}

// openByHand opens an image as another program would.
func openByHand(t *testing.T, v *harness.Volume) *rbd.Image {
	t.Helper()
	var conn *rados.Conn
	harness.Must(t, env.Do(func() (err error) {
		if conn, err = rados.NewConn(); err != nil {
			return err
		}
		if err := conn.ReadConfigFile(env.CephConf()); err != nil {
			return err
		}
		if err := conn.SetConfigOption("rbd_cache", "false"); err != nil {
			return err
		}
		return conn.Connect()
	}))
	pool, err := conn.OpenIOContext(v.GetVolumeContext()["pool"])
	harness.Must(t, err)
	image, err := rbd.OpenImage(pool, imageName(v), rbd.NoSnapshot)
	harness.Must(t, err)
	t.Cleanup(func() {
		_ = image.Close() // it fails once blocklisted
		pool.Destroy()
		conn.Shutdown()
	})
	return image
}

func TestReleaseForeignClient(t *testing.T) {
	t.Parallel()
	v, data := blockVolume(t), harness.Random(4096)
	image := openByHand(t, v)
	_, err := image.WriteAt(data, 0)
	harness.Must(t, err)
	release := wayOut(t, v.Publish(node1))
	address := release[len(release)-1]

	palisade(t, "who", v.ID()).want(0, "ForeignClient", "--client "+address)
	palisade(t, "release", v.ID(), "--yes").want(refused, "--client "+address)
	palisade(t, "release", v.ID(), "--yes", "--client=10.0.0.2:0/7").want(notFound, "neither watches nor locks")
	wantBlocklisted(t, map[string]bool{address: false, "10.0.0.2:0/7": false})

	palisade(t, append(release, "--yes")...).want(0, "other volumes", "Done.")
	pod := v.Attach(node1)
	pod.Want(0, data)
	if _, err := image.WriteAt(harness.Random(4096), 0); err == nil {
		t.Fatal("the foreign client can still write")
	}
	pod.Want(0, data)
	palisade(t, release...).want(0, "was fenced at")
}

func TestReleaseForeignMapping(t *testing.T) {
	t.Parallel()
	v := blockVolume(t)
	pod := v.Attach(node1)
	data := pod.Fill(0)
	// A mapping that the record does not list is as foreign as one made with rbd map.
	rec := v.Record()
	rec.Holders = nil
	setRecord(t, v, encode(t, rec))

	warning := "this client is not Palisade's"
	if env.Options.Mounter == lab.KRBD {
		warning = "this is a kernel client, which may serve other volumes on host " + node1Host
	}
	palisade(t, append(wayOut(t, v.Publish(node2)), "--yes")...).want(0, warning)
	wantFenced(t, pod)
	v.Attach(node2).Want(0, data)
}
