package failover

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

const healthInterval = 30 * time.Second

// Announce writes a warning about a volume on its claim, on the pods that use it, and on the nodes given.
func (c *Controller) Announce(handle, reason, message string, nodes ...string) {
	about := c.view.usersOf(c.Driver, handle)
	for _, name := range nodes {
		if node := c.view.nodes.Get("", name); node != nil {
			about = append(about, kube.Refer(node)...)
		}
	}
	c.events.Record(kube.Event{About: about, Warning: true, Reason: reason, Message: message, Subject: handle})
}

// usersOf returns a volume's claim and the pods that use it.
func (v *view) usersOf(driver, handle string) []corev1.ObjectReference {
	var users []corev1.ObjectReference
	for _, pv := range v.volumes.All() {
		claim := pv.Spec.ClaimRef
		if claim == nil || pv.Spec.CSI == nil || pv.Spec.CSI.Driver != driver || pv.Spec.CSI.VolumeHandle != handle {
			continue
		}
		if object := v.claims.Get(claim.Namespace, claim.Name); object != nil {
			users = append(users, kube.Refer(object)...)
		}
		for _, pod := range v.pods.All() {
			uses := func(source corev1.Volume) bool { return claimName(pod, source) == claim.Name }
			if pod.Namespace == claim.Namespace && slices.ContainsFunc(pod.Spec.Volumes, uses) {
				users = append(users, kube.Refer(pod)...)
			}
		}
	}
	return users
}

// reportProblems announces each attached volume that is not healthy.
func (c *Controller) reportProblems(ctx context.Context) {
	if !c.view.current() || !c.Storage.Works() {
		return
	}
	x := newIndex(c.view.snapshot(c.Driver))
	for handle, pv := range x.byHandle {
		if nodes := x.attachedTo[pv.Name]; len(nodes) > 0 {
			c.reportProblem(ctx, handle, nodes)
		}
	}
}

func (c *Controller) reportProblem(ctx context.Context, handle string, nodes []string) {
	ctx, cancel := context.WithTimeout(ctx, actionTimeout)
	defer cancel()
	switch problem, err := c.Storage.Problem(ctx, handle); {
	case err != nil:
		c.Log.Debug("could not read a volume's health", "volume", handle, "error", err)
	case problem != "":
		c.Announce(handle, "VolumeAbnormal", problem, nodes...)
	}
}
