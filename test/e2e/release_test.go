//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

// TestFromTheRelease upgrades the released commit's images and chart to the present ones, under writers.
func TestFromTheRelease(t *testing.T) {
	u := &releaseUpgrade{suite: newSuite(t)}
	u.runSteps(t,
		step{"InstallRelease", u.installRelease},
		step{"UpgradeDriver", u.upgradeDriver},
		step{"RestartOldCeph", u.restartOldCeph},
		step{"UpgradeCeph", u.upgradeCeph},
		step{"GainFilesystem", u.gainFilesystem},
		step{"FenceOldMappers", u.fenceOldMappers},
		step{"SharedFiles", u.sharedFiles},
		step{"OpenOldData", u.openOldData},
		step{"HelmTest", u.helmTest},
		step{"GrowCeph", u.growCeph},
		step{"StorageNodeKilled", u.storageNodeKilled},
	)
}

type releaseUpgrade struct {
	*suite
	// holder runs the writers, on the mappers that the release started.
	holder      *cluster.Host
	oldMappers  []string
	oldSnapshot string
}

func (u *releaseUpgrade) installRelease(t *testing.T) {
	must(t, u.nodes[0].Import("palisade-lab-ceph-released"))
	for _, node := range u.nodes {
		must(t, node.Import("palisade-released"))
	}
	u.installSnapshotController(t)
	released := filepath.Join(u.cache, "released")
	_, err := u.Helm("install", "palisade", filepath.Join(released, "deploy/chart"), "--namespace", system, "--create-namespace",
		"--values", filepath.Join(released, "test/e2e/testdata/values.yaml"), withLab, "--set=image.tag=released,lab.image.tag=released")
	must(t, err)
	u.awaitRollout(t)
	u.expectLabCeph(t, "reef")

	u.holder = u.nodes[1]
	u.prefer(t, u.holder)
	u.writers = []writer{
		u.startWriter(t, claim{Name: "files"}, false),
		u.startWriter(t, claim{Name: "shared-block", Block: true, Access: "ReadWriteMany"}, false),
	}
	u.run(t, pod{Name: "source", Claim: "source", Node: u.nodes[0].Name}, claim{Name: "source"})
	u.shell(t, "source", "echo first >/data/file; sync -f /data")
	u.oldSnapshot = u.snapshotOfClass(t, "old", "source", "palisade") // the release has no default class
	u.shell(t, "source", "echo second >/data/file; sync -f /data")
	u.gatherOn(t, u.holder)
	if u.oldMappers = mappers(t, u.holder); len(u.oldMappers) != len(u.writers) {
		t.Fatalf("%s runs the mappers %q for %d writers", u.holder.Name, u.oldMappers, len(u.writers))
	}
}

// mappers returns the process ids of a node's fuse mappers.
func mappers(t *testing.T, node *cluster.Host) []string {
	t.Helper()
	out, err := node.Run("sh", "-c", `for p in /proc/[0-9]*; do grep -qsxz mapper $p/cmdline && echo ${p#/proc/}; done; true`)
	must(t, err)
	return strings.Fields(out)
}

func (u *releaseUpgrade) expectOldMappers(t *testing.T) {
	t.Helper()
	if now := mappers(t, u.holder); !slices.Equal(now, u.oldMappers) {
		t.Fatalf("the mappers are %q, and no longer the release's %q", now, u.oldMappers)
	}
}

// expectLabCeph checks which release the lab Ceph runs, and which it has recorded for the next upgrade.
func (u *releaseUpgrade) expectLabCeph(t *testing.T, release string) {
	t.Helper()
	u.awaitPod(t, system, labCephPod)
	if version := u.inLabCeph(t, "ceph", "version"); !strings.Contains(version, release) {
		t.Fatalf("the lab Ceph is %q, and not %s", version, release)
	}
	eventually(t, func() error {
		if osdMap := u.inLabCeph(t, "ceph", "osd", "dump"); !strings.Contains(osdMap, "require_osd_release "+release) {
			return fmt.Errorf("the lab Ceph does not require %s:\n%s", release, osdMap)
		}
		return nil
	})
}

// upgradeDriver uses the command of docs/upgrade.md.
func (u *releaseUpgrade) upgradeDriver(t *testing.T) {
	calm := u.expectCalm(t)
	_, err := u.changeValues("--set=ceph.pool=other")
	expectFailure(t, err, "nothing was changed", "ceph.statePool=rbd")
	_, err = u.changeValues(labNodes(storageNode{Name: "node-2"}, storageNode{Name: "node-3"}))
	expectFailure(t, err, "nothing was changed", "take node-1 out", "only copy")
	_, err = u.Helm("upgrade", "palisade", chart, "--namespace", system, "--reset-then-reuse-values",
		"--set=image.tag=dev,lab.image.tag=dev")
	must(t, err)
	u.awaitRollout(t)
	calm(t)
	u.expectOldMappers(t)
	u.expectNodesHaveLessPower(t)
	u.expectPalisade(t, "status", true, "default/files", "default/source")

	// An old mapper holds the lock, so it is the one that takes this snapshot for the new controller.
	u.snapshot(t, "new", "files")
	calm(t)
}

// restartOldCeph is as when the lab Ceph's node reboots: the old pod needs its script again.
func (u *releaseUpgrade) restartOldCeph(t *testing.T) {
	calm := u.expectCalm(t)
	script, err := os.ReadFile(filepath.Join(u.cache, "released/deploy/chart/files/lab-ceph.sh"))
	must(t, err)
	kept := u.kubectl(t, "get", "-n", system, "configmap/palisade-lab-script", "-o", `jsonpath={.data.lab-ceph\.sh}`)
	if kept != strings.TrimSpace(string(script)) {
		t.Fatalf("the upgrade has changed the old pod's script to:\n%s", kept)
	}
	_, _ = u.Kubectl("", "exec", "-n", system, labCephPod, "--", "bash", "-c", "kill 1") // It may end with the container.
	u.kubectl(t, "wait", "-n", system, "pod/"+labCephPod, "--timeout="+patience.String(),
		"--for=jsonpath={.status.containerStatuses[0].restartCount}=1")
	u.expectLabCeph(t, "reef")
	calm(t)
}

func (u *releaseUpgrade) upgradeCeph(t *testing.T) {
	calm, addedCapsKept := u.expectCalm(t), u.addLabCaps(t)
	start := time.Now()
	u.kubectl(t, "delete", "-n", system, "pod/"+labCephPod)
	u.expectLabCeph(t, "tentacle")
	calm(t)
	u.report(t, "from deleting the pod of Ceph 18 to writing on Ceph 20", time.Since(start))
	addedCapsKept(t)
	u.expectOldMappers(t)
	if health := u.inLabCeph(t, "ceph", "health", "detail"); strings.HasPrefix(health, "HEALTH_ERR") {
		t.Error(health)
	}
}

// gainFilesystem uses it through plugins that connected before their key had its caps.
// Then it kills the manager and the MDS, which must come back with no restart of the monitor and the OSD.
func (u *releaseUpgrade) gainFilesystem(t *testing.T) {
	calm := u.expectCalm(t)
	u.run(t, pod{Name: "gained", Claim: "gained", Node: u.holder.Name}, claim{Name: "gained", Access: readWriteMany})
	u.expectOutput(t, "gained", "echo kept >/data/file; "+mountType, "fuse.ceph-fuse")
	for _, daemon := range []string{"ceph-mgr", "ceph-mds"} {
		killProcess(t, u.nodes[0], daemon)
	}
	u.expectOutput(t, "gained", "mkdir /data/new; mv /data/file /data/new; cat /data/new/file", "kept")
	u.removeClaim(t, "gained", "pod/gained")
	if restarts := u.awaitPod(t, system, labCephPod).Status.ContainerStatuses[0].RestartCount; restarts > 0 {
		t.Errorf("the lab Ceph has restarted %d times", restarts)
	}
	calm(t)
}

// fenceOldMappers leaves them running behind a cut, for the new plugin to tear down when their node returns.
func (u *releaseUpgrade) fenceOldMappers(t *testing.T) {
	u.prefer(t, u.nodes[2])
	start := time.Now()
	must(t, u.holder.Cut())
	u.report(t, "failover from the release's mappers", u.awaitFailover(t, u.holder, start).Sub(start))
	must(t, u.holder.Heal())
	u.awaitReturn(t, u.holder)
	eventually(t, func() error {
		if left := mappers(t, u.holder); len(left) > 0 {
			return fmt.Errorf("%s still runs the mappers %q", u.holder.Name, left)
		}
		return nil
	})
}

// openOldData restores the release's snapshot, and moves a volume off an old mapper in good order.
func (u *releaseUpgrade) openOldData(t *testing.T) {
	u.create(t, claim{Name: "restored", Source: u.oldSnapshot}, pod{Name: "restored", Claim: "restored"})
	u.kubectl(t, "delete", "pod/source")
	u.run(t, pod{Name: "moved", Claim: "source", Node: u.holder.Name})
	u.expectOutput(t, "moved", "cat /data/file", "second")
	u.awaitPod(t, "default", "restored")
	u.expectOutput(t, "restored", "cat /data/file", "first")
	u.awaitWriters(t)
}

// TestImageNeedsCeph20 builds the Dockerfile on the release's base image, which has Ceph 18.
func TestImageNeedsCeph20(t *testing.T) {
	store := filepath.Join(cacheDir(t), "buildah")
	out, err := exec.Command("unshare", "--mount", "buildah", "--root", store, "--runroot", store+"-run", "build", "--layers",
		"--isolation=chroot", "--pull-never", "--target=runtime", "--build-arg=BASE_IMAGE=localhost/debian:trixie", "../..").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "BASE_IMAGE has Ceph 18.") {
		t.Errorf("the build must fail and name the base image's Ceph, but: %v\n%s", err, out)
	}
}
