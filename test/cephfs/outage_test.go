package cephfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// A refusal is told from a hang by its words: a call that ran out of time could not name the cause.

func TestWithNoMDSFencesWaitAndBlockVolumesGoOn(t *testing.T) {
	v, idle := env.Create(t, withMode(harness.RWO)), env.Create(t, shared())
	pod := v.Attach(nodeA)
	data, client := pod.Fill(0), clientOn(t, v, nodeA)
	harness.Must(t, idle.Publish(nodeB))

	// While the monitors still take it for active, an MDS that is frozen confirms nothing.
	env.Break(t, lab.Freeze, lab.MDSName(0))
	harness.WantCode(t, v.Unpublish(nodeA), codes.Unavailable, "stays closed", "MDS")
	env.Break(t, lab.Kill, lab.MDSName(0))
	env.Run(t, "ceph", "mds", "fail", lab.Filesystem+":0")

	const cause = "filesystem shared has no active MDS"
	_, createErr := env.TryCreate(t, shared())
	_, snapshotErr := idle.Snapshot(harness.Name("snapshot"))
	for _, err := range []error{v.Unpublish(nodeA), v.Publish(nodeB), idle.Publish(nodeA), idle.Stage(nodeB), idle.Expand(1 << 30), createErr, snapshotErr} {
		harness.WantCode(t, err, codes.Unavailable, cause)
	}
	v.WantHealth("MDSUnavailable", "FenceUnconfirmed")
	harness.Must(t, errors.Join(idle.Unpublish(nodeB), idle.Delete())) // neither has a client to fence

	image := env.Create(t, harness.Claim{})
	first := image.Attach(nodeA)
	written := first.Fill(0)
	harness.Must(t, image.Unpublish(nodeA))
	image.Attach(nodeB).Want(0, written)

	env.Break(t, lab.Restart, lab.MDSName(0))
	_, err := env.ActiveMDS(harness.Context(t))
	harness.Must(t, err)
	v.Attach(nodeB).Want(0, data)
	if hasSession(t, client) {
		t.Error("the new MDS has the fenced client's session")
	}
	env.WantGone(t, harness.Traces(idle)...)
}

func TestWithNoManagerMountsAndFencesGoOn(t *testing.T) {
	v := env.Create(t, withMode(harness.RWO))
	env.Break(t, lab.Kill, lab.Manager)
	env.Run(t, "ceph", "mgr", "fail")
	_, err := env.TryCreate(t, shared())
	harness.WantCode(t, err, codes.Unavailable, "no active manager")
	data := v.Attach(nodeA).Fill(0)
	harness.Must(t, v.Unpublish(nodeA))
	v.Attach(nodeB).Want(0, data)
	v.WantHealth()
	restartManager(t, shared())
}

// restartManager waits until the claim is served. The new manager may have to wait for the old one's session.
func restartManager(t *testing.T, claim harness.Claim) {
	t.Helper()
	env.Break(t, lab.Restart, lab.Manager)
	claim.Name = cmp.Or(claim.Name, harness.Name("pvc"))
	harness.Eventually(t, "the new manager", func() error { _, err := env.TryCreate(t, claim); return err })
}

func TestAMissingCapIsNamed(t *testing.T) {
	v := env.Create(t, shared())
	lacking := func(changes map[string]string) *harness.Volume {
		caps := map[string]string{
			"mon": lab.MonCaps + ", allow r", "osd": "allow rw tag cephfs metadata=*, allow rw tag cephfs data=*",
			"mgr": "allow rw", "mds": "allow *",
		}
		maps.Copy(caps, changes)
		var more []string
		for _, service := range []string{"mgr", "mds"} {
			if caps[service] != "" {
				more = append(more, service, caps[service])
			}
		}
		key, err := env.NewKey(harness.Context(t), harness.Name("lacking"), caps["mon"], caps["osd"], more...)
		harness.Must(t, err)
		with := v.In(t)
		with.Secrets = map[string]string{"userID": key.UserID, "userKey": key.UserKey}
		return with
	}
	creating := func(with *harness.Volume) error {
		claim := shared()
		claim.Name, claim.Secrets = harness.Name("pvc"), with.Secrets
		_, err := env.TryCreate(t, claim)
		claim.Secrets = nil
		env.Create(t, claim) // the same claim goes on once the key is right
		return err
	}
	harness.WantCode(t, creating(lacking(map[string]string{"mon": lab.MonCaps})), codes.PermissionDenied, "mon 'allow r'")
	harness.WantCode(t, creating(lacking(map[string]string{"mgr": ""})), codes.PermissionDenied, "mgr 'allow rw'")
	harness.WantCode(t, creating(lacking(map[string]string{"osd": lab.OSDCaps("rbd")})), codes.PermissionDenied, "metadata pool")
	harness.WantCode(t, lacking(map[string]string{"mds": "allow rw"}).Publish(nodeA), codes.PermissionDenied, "mds 'allow *'")
	// Ceph 20's MDS says nothing at all to a key that has no mds caps, so the refusal names that as one of two causes.
	noMDSCaps := lacking(map[string]string{"mds": ""})
	if err := noMDSCaps.Publish(nodeA); !strings.Contains(fmt.Sprint(err), "mds 'allow *'") {
		t.Errorf("with no mds caps, a publish gave %v", err)
	}
	harness.Must(t, v.Publish(nodeA))
	harness.WantCode(t, lacking(map[string]string{"mon": lab.MonCaps}).Stage(nodeA), codes.PermissionDenied, "mon 'allow r'")
	harness.WantCode(t, lacking(map[string]string{"osd": "allow rw tag cephfs metadata=*"}).Stage(nodeA), codes.PermissionDenied, "data=shared")
	harness.WantCode(t, lacking(map[string]string{"mds": "allow rw path=/elsewhere"}).Stage(nodeA), codes.PermissionDenied, "mds 'allow rw'")
	if err := noMDSCaps.Stage(nodeA); !strings.Contains(fmt.Sprint(err), "mds 'allow rw'") {
		t.Errorf("with no mds caps, a staging gave %v", err)
	}
	harness.Must(t, v.Stage(nodeA))
}

func TestAPublishIsRefusedIfTheDriversOwnKeyCouldNotFence(t *testing.T) {
	able, err := env.Key(lab.Controller)
	harness.Must(t, err)
	blockOnly, err := env.NewKey(harness.Context(t), harness.Name("block"), lab.MonCaps, lab.OSDCaps("rbd"))
	harness.Must(t, err)
	env.Extra(t, lab.Driver{Name: "block-only", Key: blockOnly})
	v := env.Create(t, shared()).Via("block-only")
	v.Secrets = map[string]string{"userID": able.UserID, "userKey": able.UserKey}
	harness.WantCode(t, v.Publish(nodeA), codes.PermissionDenied, "the driver's own key", "mon 'allow r'")
}

func TestAMissingManagerModuleIsNamed(t *testing.T) {
	conf, err := os.ReadFile(env.CephConf())
	harness.Must(t, err)
	without := strings.Replace(string(conf), "mgr_disabled_modules = ", "mgr_disabled_modules = volumes ", 1)
	harness.Must(t, os.WriteFile(env.CephConf(), []byte(without), 0o600))
	// The lab would wait for the module for good.
	restarting, giveUp := context.WithCancel(harness.Context(t))
	restarted := make(chan error)
	go func() { restarted <- env.Fault(restarting, lab.Restart, lab.Manager) }()
	claim := shared()
	harness.Eventually(t, "the refusal", func() error {
		claim.Name = harness.Name("pvc")
		if _, err := env.TryCreate(t, claim); !strings.Contains(fmt.Sprint(err), "module volumes is not running") {
			return fmt.Errorf("got %v", err) //nolint:errorlint // it may be nil
		}
		return nil
	})
	env.Create(t, harness.Claim{})
	giveUp()
	<-restarted
	harness.Must(t, os.WriteFile(env.CephConf(), conf, 0o600))
	restartManager(t, claim)
}
