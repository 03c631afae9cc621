package failover

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

const healthInterval = 30 * time.Second

// Announce writes an Event about an image on its claim, on the pods that use it, and on the nodes given.
func (c *Controller) Announce(pool, image string, event kube.Event, nodes ...string) {
	for _, pv := range c.view.volumes.All() {
		source := pv.Spec.CSI
		if source == nil || source.Driver != c.Driver || source.VolumeAttributes["pool"] != pool {
			continue
		}
		if source.VolumeAttributes["imageName"] == image || source.VolumeHandle == image {
			c.announce(pv, event, nodes)
		}
	}
}

func (c *Controller) announce(pv *corev1.PersistentVolume, event kube.Event, nodes []string) {
	for _, name := range nodes {
		if node := c.view.nodes.Get("", name); node != nil {
			event.About = append(event.About, kube.Refer(node)...)
		}
	}
	if claim := pv.Spec.ClaimRef; claim != nil {
		event.About = append(event.About, *claim)
		for _, pod := range c.view.pods.All() {
			uses := func(source corev1.Volume) bool { return claimName(pod, source) == claim.Name }
			if pod.Namespace == claim.Namespace && slices.ContainsFunc(pod.Spec.Volumes, uses) {
				event.About = append(event.About, kube.Refer(pod)...)
			}
		}
	}
	c.events.Record(event)
}

// reportProblems announces each attached volume that is not healthy.
func (c *Controller) reportProblems(ctx context.Context) {
	if !c.view.current() || !c.storage.Works() {
		return
	}
	x := newIndex(c.view.snapshot(c.Driver))
	for _, pv := range x.byHandle {
		if nodes := x.attachedTo[pv.Name]; len(nodes) > 0 {
			c.reportProblem(ctx, pv, nodes)
		}
	}
}

func (c *Controller) reportProblem(ctx context.Context, pv *corev1.PersistentVolume, nodes []string) {
	ctx, cancel := context.WithTimeout(ctx, actionTimeout)
	defer cancel()
	switch problem, err := c.storage.Problem(ctx, pv.Spec.CSI.VolumeHandle); {
	case err != nil:
		c.Log.Debug("could not read a volume's health", "volume", pv.Name, "error", err)
	case problem != "":
		c.announce(pv, kube.Event{Warning: true, Reason: "VolumeAbnormal", Message: problem, Subject: pv.Name}, nodes)
	}
}
