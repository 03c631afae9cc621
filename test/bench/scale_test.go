package bench

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/heartbeat"
	"github.com/palisade-csi/palisade/internal/volume"
	h "github.com/palisade-csi/palisade/test/harness"
)

const (
	heartsVariable = "PALISADE_BENCH_HEARTS"
	volumesPerNode = 20
)

var scale = flag.Int("scale", 10000, "volumes in the large lab, which has a heartbeat for every 20")

// hearts are nodes that run the node plugin's heartbeat, and nothing else of it.
type hearts struct {
	Config      ceph.Config
	First, Last int
}

// beatAsNodes is the life of this program as a child, on the lab's network.
func beatAsNodes(spec string) {
	var wanted hearts
	if err := json.Unmarshal([]byte(spec), &wanted); err != nil {
		panic(err)
	}
	client := ceph.NewClient(wanted.Config)
	for n := wanted.First; n <= wanted.Last; n++ {
		id := fmt.Sprint("extra-", n)
		node := state.Node{Boot: record.Boot{ID: id, Machine: id}, Topology: volume.Everywhere(), Mounter: volume.FUSE}
		go heartbeat.NewWriter(client, id, node).Run(context.Background())
		time.Sleep(heartbeat.Interval / time.Duration(wanted.Last-wanted.First+1))
	}
	_, _ = os.Stdin.Read(make([]byte, 1)) // until the parent ends
	os.Exit(0)
}

func startHearts(b *testing.B, env *h.Env, first, last int) {
	spec := must[[]byte](b)(json.Marshal(hearts{Config: env.CephConfig(), First: first, Last: last}))
	cmd := env.Command(context.Background(), "env", heartsVariable+"="+string(spec), must[string](b)(os.Executable()))
	stdin, err := cmd.StdinPipe()
	h.Must(b, err)
	h.Must(b, cmd.Start())
	b.Cleanup(func() { _, _ = stdin.Close(), cmd.Wait() })
}

// BenchmarkScale measures one lab at a tenth of its size, and again once it has grown.
func BenchmarkScale(b *testing.B) {
	env := startLab(b, lab.Fuse, 2)
	librbd, ours := connect(b, env), palisade(b, env)
	defer librbd.close()
	grow := func(from, to int) timings {
		atOnce(b, to-from, func(int) error { return errorOf(ours.tryCreate(h.Claim{})) })
		startHearts(b, env, from/volumesPerNode+1, to/volumesPerNode)
		time.Sleep(10 * time.Second)
		took := timings{}
		for range *rounds {
			ours.liveAndDie(took, true)
			librbd.awaitEmptyTrash()
			took.time("bare create", func() { librbd.create() })
			took.time("a page of 100 volumes", func() {
				h.Must(b, errorOf(ours.controller.ListVolumes(b.Context(), &csi.ListVolumesRequest{MaxEntries: 100})))
			})
		}
		memory := ours.memory()
		took["memory"], took["threads"] = &memory, &sample{procValue(b, ours.pid, "status", "Threads")}
		return took
	}
	small, large := grow(0, *scale/10), grow(*scale/10, *scale)
	add := func(what, unit string, goal aim) {
		results.add(fmt.Sprintf("%d volumes, %d nodes: %s", *scale, *scale/volumesPerNode, what), unit, large.of(what), "a tenth of that", small.of(what), goal)
	}
	for _, call := range []string{"create", "expand", "clean publish", "refusal", "clean unpublish", "delete", "a page of 100 volumes"} {
		add(call, "ms", within(1.2))
	}
	add("bare create", "ms", none)
	add("memory", "MB", none)
	add("threads", "threads", none)
}
