//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"testing"
)

// groupSnapshot takes one of two claims while a pod writes each line first to the left one and then to the right.
func (s *suite) groupSnapshot(t *testing.T) {
	s.create(t, claim{Name: "ordered-left"}, claim{Name: "ordered-right"}, pair{Name: "ordered",
		Script: "while sleep 0.1; do for side in left right; do echo line >>/$side/lines; sync -f /$side; done; done"})
	s.kubectl(t, "label", "pvc", "ordered-left", "ordered-right", "e2e/group=ordered")
	s.awaitPod(t, "default", "ordered")
	s.awaitLines(t, "ordered", 2)

	s.createManifest(t, `{apiVersion: groupsnapshot.storage.k8s.io/v1, kind: VolumeGroupSnapshot, metadata: {name: ordered},
		spec: {source: {selector: {matchLabels: {e2e/group: ordered}}}}}`)
	s.kubectl(t, "wait", "volumegroupsnapshot/ordered", "--for=jsonpath={.status.readyToUse}=true", "--timeout="+patience.String())
	_, atMost := s.countLines(t, "ordered")
	s.awaitLines(t, "ordered", atMost+3) // Neither volume is left paused.
	s.kubectl(t, "delete", "pod/ordered", "--wait=false")

	for _, side := range []string{"left", "right"} {
		member := s.kubectl(t, "get", "volumesnapshots", "-o",
			`jsonpath={.items[?(@.spec.source.persistentVolumeClaimName=="ordered-`+side+`")].metadata.name}`)
		s.create(t, claim{Name: "instant-" + side, Source: "{apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: " + member + "}"})
	}
	s.create(t, pair{Name: "instant"})
	s.awaitPod(t, "default", "instant")
	if left, right := s.countLines(t, "instant"); right < 1 || right > atMost || left < right || left > right+1 {
		t.Errorf("the restored claims have %d and %d lines, which is no instant between lines 1 and %d", left, right, atMost)
	}
	s.kubectl(t, "delete", "volumegroupsnapshot/ordered", "--timeout="+patience.String())
}

func (s *suite) countLines(t *testing.T, pair string) (left, right int) {
	t.Helper()
	_, err := fmt.Sscan(s.shell(t, pair, "for side in left right; do cat /$side/lines | wc -l; done"), &left, &right)
	must(t, err)
	return left, right
}

func (s *suite) awaitLines(t *testing.T, pair string, want int) {
	t.Helper()
	eventually(t, func() error {
		if _, right := s.countLines(t, pair); right < want {
			return fmt.Errorf("pod %s has written %d lines, not %d", pair, right, want)
		}
		return nil
	})
}

// attributesClass lowers a running pod's limit. A busy machine can only make its writes slower still.
func (s *suite) attributesClass(t *testing.T) {
	const limit, writes = 10, 100 // The limit is that of the class "slow".
	s.run(t, pod{Name: "tuned", Claim: "tuned", Block: true}, claim{Name: "tuned", Attributes: "fast", Block: true})
	s.kubectl(t, "patch", "pvc/tuned", "-p", `{"spec": {"volumeAttributesClassName": "slow"}}`)
	s.kubectl(t, "wait", "pvc/tuned", "--for=jsonpath={.status.currentVolumeAttributesClassName}=slow", "--timeout="+patience.String())

	seconds, err := strconv.ParseFloat(s.shell(t, "tuned",
		fmt.Sprintf("time -f %%e -o /took dd if=/dev/zero of=/data bs=4k count=%d oflag=direct 2>/dev/null; cat /took", writes)), 64)
	must(t, err)
	t.Logf("%d writes took %.1f s under a limit of %d a second", writes, seconds, limit)
	// The first write waits for nothing, and the time is rounded.
	if allowed := limit*seconds + 2; writes > allowed {
		t.Errorf("the limit allows only %.0f", allowed)
	}
}
