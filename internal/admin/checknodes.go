package admin

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/datapath/fuse"
	"github.com/palisade-csi/palisade/internal/datapath/krbd"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/volume"
)

func checkNodes(ctx context.Context, d *Doctor) (err error) {
	d.seenNodes, err = d.nodes(ctx, anyNode)
	if err != nil {
		return err
	}
	for _, node := range d.seenNodes {
		switch {
		case node.Problem != "":
			d.report(Warning, node.Problem, "start the node's plugin, which replaces it")
		case !node.Alive:
			d.reportSilent(ctx, node)
		case node.skew != 0:
			skew := node.skew.Abs().Round(time.Second)
			d.report(Warning, fmt.Sprintf("the clock of node %q is %s off this machine's", node.ID, skew),
				"synchronise the clocks")
		}
	}
	if len(d.seenNodes) == 0 {
		d.report(Warning, "no node plugin has reached Ceph", "see the log of a node plugin")
	}
	d.allWell("heartbeats come from " + count(len(d.seenNodes), "node"))
	return nil
}

func (d *Doctor) reportSilent(ctx context.Context, node Node) {
	// The error is dropped, because checkFences reports a blocklist that cannot be read.
	entry, _ := fromCluster(ctx, d.Admin, "", func(link *ceph.Link) (string, error) {
		return link.HostEntry(node.Host)
	})
	if entry != "" {
		d.report(Failure,
			fmt.Sprintf("node %q is silent: Ceph's blocklist has %s, which covers its whole host", node.ID, entry),
			"the entry is not Palisade's: find out who fenced the node before you remove it")
		return
	}
	d.report(Warning, fmt.Sprintf("node %q is silent: its last heartbeat was %s", node.ID, ago(node.age)),
		fmt.Sprintf(`see its plugin's log, or if it is gone for good run "palisade forget %s"`, node.ID))
}

func checkMapper(_ context.Context, d *Doctor) error {
	byMounter := map[volume.Mounter]int{}
	for _, node := range d.seenNodes {
		if node.Alive {
			byMounter[node.Mounter]++
		}
	}
	for _, mounter := range slices.Sorted(maps.Keys(byMounter)) {
		d.report(OK, fmt.Sprintf("%s is the data path of %s", mounter, count(byMounter[mounter], "node")), "")
	}
	if !d.ThisNode {
		return nil
	}
	switch krbdErr, fuseErr := (krbd.Mapper{}).Probe(), (fuse.Mapper{}).Probe(); {
	case krbdErr == nil:
		d.report(OK, "this machine can use krbd", "")
	case fuseErr == nil:
		d.report(Warning, fmt.Sprintf("this machine can only use fuse, the slower path: %v", krbdErr),
			"install the kernel's rbd module")
	default:
		d.report(Failure, fmt.Sprintf("no data path works on this machine: %v; %v", krbdErr, fuseErr),
			"run it privileged, on a kernel with rbd or with FUSE and loop devices")
	}
	return nil
}

func checkTools(_ context.Context, d *Doctor) error {
	if !d.ThisNode {
		return nil
	}
	// Only some nodes need ceph-fuse, and checkFilesystems says if this is one.
	programs := filter(slices.Sorted(maps.Keys(exec.Packages)), func(name string) bool { return name != "ceph-fuse" })
	for _, program := range programs {
		if err := exec.Need(program); err != nil {
			d.report(Failure, "this machine lacks "+program, "install the package "+exec.Packages[program])
		}
	}
	d.allWell("this machine has " + strings.Join(programs, ", "))
	return nil
}
