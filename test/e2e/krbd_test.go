//go:build e2e

package e2e

import (
	"strings"
	"testing"
	"time"
)

// TestKRBD has the chart's node pod drive the kernel's rbd and ceph modules, on a fourth node that is a QEMU guest.
func TestKRBD(t *testing.T) {
	s := newSuite(t)
	defer func() {
		if t.Failed() {
			s.describeFailure(t)
		}
	}()
	guest := s.joinGuest(t, "palisade")
	const auto = "--set=node.mounter=auto"
	s.helm(t, withLab, auto)
	s.kubectl(t, "rollout", "status", "-n", system, "daemonset/palisade-node", "deployment/palisade-controller")
	s.writers = []writer{s.startWriter(t, claim{Name: "files"}, false), s.startWriter(t, claim{Name: "block", Block: true}, false)}
	s.awaitWriters(t)
	s.gatherOn(t, guest)

	onGuest := func(script string) string {
		plugin := s.kubectl(t, "get", "pods", "-n", system, "-o=name", "-l", componentLabel+"=node", "--field-selector=spec.nodeName="+guest.Name)
		return s.awaitKubectl(t, "exec", "-n", system, plugin, "--", "sh", "-c", script)
	}
	if mappings := strings.Fields(onGuest("ls /sys/bus/rbd/devices")); len(mappings) != len(s.writers) {
		t.Fatalf("the guest's kernel has the mappings %q, and it runs %d writers", mappings, len(s.writers))
	}

	s.createManifest(t, `{"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttributesClass", "metadata": {"name": "capped"},
		"driverName": "`+driverName+`", "parameters": {"maxWriteIops": "500"}}`)
	s.kubectl(t, "patch", "pvc/block", "-p", `{"spec": {"volumeAttributesClassName": "capped"}}`)
	s.kubectl(t, "wait", "pvc/block", "--for=jsonpath={.status.currentVolumeAttributesClassName}=capped", "--timeout="+patience.String())
	if limits := onGuest("cat /host/cgroup/kubepods/io.max"); !strings.Contains(limits, "wiops=500") {
		t.Errorf("the pods' cgroup has the limits %q", limits)
	}

	sharers := s.startSharers(t, "shared", guest)
	s.expectOutput(t, sharers.holder.pod(), mountType, "ceph")
	calm, upgraded := s.expectCalm(t), time.Now()
	s.helm(t, withLab, auto, "--set=log.format=json")
	s.kubectl(t, "rollout", "status", "-n", system, "daemonset/palisade-node", "deployment/palisade-controller")
	if command := onGuest(`cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' '`); !strings.Contains(command, "--log-format=json") {
		t.Fatal("the guest's plugin was not replaced")
	}
	calm(t)
	sharers.expectUndisturbed(t, upgraded)

	s.prefer(t, s.nodes[1])
	cut := time.Now()
	must(t, guest.Cut())
	for _, w := range s.writers {
		moved := w.await(t, cut, "record off the guest", func(e entry) bool { return e.event == "ack" && e.node != guest.Name })
		s.report(t, "failover of "+w.Name+" from a krbd node that is cut off", moved.at.Sub(cut))
	}
	sharers.awaitFailover(t, cut)
	must(t, guest.Heal())
	sharers.remove(t)
	s.awaitHealthy(t) // the taint goes only once the old mappings have
	sharers.checkJournals(t)
	s.gatherOn(t, guest)
	s.awaitWriters(t)
}
