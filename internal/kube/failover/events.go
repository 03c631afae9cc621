package failover

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

const healthInterval = 15 * time.Second

// RecordOnImage writes an Event about an image or a subvolume on its PVC, on its pods, and on the nodes given.
func (c *Controller) RecordOnImage(pool, image string, event kube.Event, nodes ...string) {
	objects := c.Cluster.Objects()
	for _, pv := range objects.Volumes {
		source := pv.Spec.CSI
		if source == nil || source.Driver != c.Driver || poolOf(pv) != pool {
			continue
		}
		attributes := source.VolumeAttributes
		if cmp.Or(attributes["subvolumeName"], attributes["imageName"]) == image || source.VolumeHandle == image {
			c.recordOnPV(objects, pv, event, nodes)
		}
	}
}

// RecordOnPVC writes an Event on what it is already about, and on the PVC of a volume if handle names one.
func (c *Controller) RecordOnPVC(handle string, event kube.Event) {
	for _, pv := range c.Cluster.Objects().Volumes {
		source, pvc := pv.Spec.CSI, pv.Spec.ClaimRef
		if source != nil && source.Driver == c.Driver && source.VolumeHandle == handle && pvc != nil {
			event.About = append(event.About, *pvc)
		}
	}
	c.Cluster.Record(event)
}

func (c *Controller) recordOnPV(objects Objects, pv *corev1.PersistentVolume, event kube.Event, nodes []string) {
	for _, node := range objects.AllNodes {
		if slices.Contains(nodes, node.Name) {
			event.About = append(event.About, kube.Refer(node)...)
		}
	}
	if pvc := pv.Spec.ClaimRef; pvc != nil {
		event.About = append(event.About, *pvc)
		for _, pod := range objects.Pods {
			uses := func(source corev1.Volume) bool { return pvcName(pod, source) == pvc.Name }
			// What happens to a shared volume on one node does not concern its pods on the others.
			concerned := singleNode(pv) || slices.Contains(nodes, pod.Spec.NodeName)
			if concerned && pod.Namespace == pvc.Namespace && slices.ContainsFunc(pod.Spec.Volumes, uses) {
				event.About = append(event.About, kube.Refer(pod)...)
			}
		}
	}
	c.Cluster.Record(event)
}

// reportProblems writes an Event for each attached volume that is unhealthy in two checks in a row. A single check may
// only have caught a mount or a failover that was under way.
func (c *Controller) reportProblems(ctx context.Context) {
	objects := c.Cluster.Objects()
	if !objects.APIWorks || !c.storage.Works() {
		return
	}
	x, earlier := newIndex(Observation{Objects: objects, Driver: c.Driver}), c.unhealthy
	c.unhealthy = map[string]bool{}
	for handle, pv := range x.byHandle {
		nodes := x.attachedTo[pv.Name]
		if len(nodes) == 0 {
			continue
		}
		problem := c.problem(ctx, handle)
		c.unhealthy[handle] = problem != ""
		if problem != "" && earlier[handle] {
			event := kube.Event{Warning: true, Reason: "VolumeAbnormal", Message: problem, Subject: pv.Name}
			c.recordOnPV(objects, pv, event, nodes)
		}
	}
}

func (c *Controller) problem(ctx context.Context, handle string) string {
	ctx, cancel := context.WithTimeout(ctx, actionTimeout)
	defer cancel()
	problem, err := c.storage.Problem(ctx, handle)
	if err != nil {
		c.Log.Debug("could not read a volume's health", "volume", handle, "error", err)
	}
	return problem
}
