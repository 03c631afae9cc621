package failover

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// disruptionReason is that of the DisruptionTarget condition on the pods that Palisade ends.
const disruptionReason = "DeletionByPalisade"

// failOverNode taints the node first, so that no replacement is scheduled onto it, and then starts a job for each move.
func (c *Controller) failOverNode(ctx context.Context, failover NodeFailover) {
	node := failover.Node
	jobOf := func(move Move) job { return job{node.Name, move.Volumes[0].Handle} }
	moves := slices.DeleteFunc(failover.Moves, func(move Move) bool {
		_, running := c.busy.Load(jobOf(move))
		return running
	})
	if len(moves) == 0 && failover.Failure == "" {
		return
	}
	c.run(ctx, job{node: node.Name}, func(attempt context.Context) error {
		unchanged, err := c.Cluster.Unchanged(attempt, node)
		if !unchanged {
			return err
		}
		if failover.Failure != "" {
			if err := c.taint(attempt, node.Node, failover.Failure); err != nil {
				return err
			}
		}
		for _, move := range moves {
			c.run(ctx, jobOf(move), func(ctx context.Context) error { return c.move(ctx, node.Node, move) })
		}
		return nil
	})
}

func (c *Controller) taint(ctx context.Context, node *corev1.Node, failure string) error {
	key := TaintKey(c.Driver)
	if err := c.Cluster.AddTaint(ctx, node, key); err != nil {
		return fmt.Errorf("taint the node: %w", err)
	}
	c.Count(NodeFailed)
	c.Log.Warn("node failed", "node", node.Name, "reason", failure)
	c.Cluster.Record(kube.Event{
		About: kube.Refer(node), Warning: true, Reason: "NodeFailed",
		Message: fmt.Sprintf("node %q has failed (%s): tainted it %s", node.Name, failure, key),
	})
	return nil
}

// move fences a group's volumes and only then lets Kubernetes know that they are free.
func (c *Controller) move(ctx context.Context, node *corev1.Node, move Move) error {
	unfenced, proceed, err := c.stillToFence(ctx, node, move)
	if !proceed {
		return err
	}
	for _, v := range unfenced {
		if err := c.storage.Release(ctx, v.Handle, node.Name, "failover: "+move.Reason); err != nil {
			c.Count(FenceFailed)
			c.Cluster.Record(kube.Event{
				About: move.about(node), Warning: true, Reason: "FenceFailed", Subject: v.Handle,
				Message: fmt.Sprintf("volume %s stays on node %q until its fence is confirmed: %v", v, node.Name, err),
			})
			return fmt.Errorf("fence volume %s: %w", v, err)
		}
	}
	if err := c.forceDelete(ctx, node, move); err != nil {
		return err
	}
	if err := c.markFailed(ctx, move); err != nil {
		return err
	}
	return c.forgetVolumes(ctx, node, move.Volumes)
}

// stillToFence returns the volumes that lack a confirmed fence. A move that follows a release proceeds only if one of
// its volumes is still released, as the node may have been granted it again since the decision.
func (c *Controller) stillToFence(
	ctx context.Context, node *corev1.Node, move Move,
) (unfenced []Volume, proceed bool, _ error) {
	if !move.Released {
		return move.Volumes, true, nil
	}
	for _, v := range move.Volumes {
		holding, err := c.storage.Holding(ctx, v.Handle, node.Name, false)
		if err != nil {
			return nil, false, fmt.Errorf("read the holders of volume %s: %w", v, err)
		}
		proceed = proceed || holding.Taken
		if !holding.Fenced {
			unfenced = append(unfenced, v)
		}
	}
	return unfenced, proceed, nil
}

// forceDelete reports and counts only the pods that this call deleted, so that no two replicas count the same pod.
func (c *Controller) forceDelete(ctx context.Context, node *corev1.Node, move Move) (failed error) {
	var deleted, finalizers []string
	var subject string
	for _, pod := range move.remaining() {
		if err := c.Cluster.DeletePod(ctx, pod, true); err != nil {
			failed = fmt.Errorf("delete pod %s: %w", podName(pod), err)
			break
		}
		c.Count(PodMoved)
		deleted = append(deleted, podName(pod))
		finalizers = append(finalizers, pod.Finalizers...)
		subject = string(pod.UID)
	}
	if len(deleted) == 0 {
		return failed
	}
	c.Log.Warn("failed over", "node", node.Name, "pods", deleted, "volumes", move.volumeNames(), "reason", move.Reason)
	message := fmt.Sprintf("fenced volume %s on node %q and deleted pod %s, because %s",
		move.volumeNames(), node.Name, strings.Join(deleted, ", "), move.Reason)
	if len(finalizers) > 0 {
		message += fmt.Sprintf(". The pod's name is free once the owner of its finalizer %s removes that",
			strings.Join(finalizers, ", "))
	}
	c.Cluster.Record(kube.Event{
		About: move.about(node), Warning: true, Reason: "FailedOver", Subject: subject, Message: message,
	})
	return failed
}

// markFailed ends the pods that finalizers keep. Until a pod has ended, Kubernetes keeps its volumes attached, and a
// Job with a podFailurePolicy does not replace it.
func (c *Controller) markFailed(ctx context.Context, move Move) error {
	disruption := kube.Disruption{
		Reason: disruptionReason, Message: "its volumes were fenced, because " + move.Reason,
		FailedAt: time.Now().Add(-move.Silent),
	}
	for _, pod := range move.Pods {
		if len(pod.Finalizers) == 0 {
			continue
		}
		if _, err := c.Cluster.Disrupt(ctx, pod, disruption); err != nil && !lostRace(err) {
			return fmt.Errorf("mark pod %s as failed: %w", podName(pod), err)
		}
	}
	return nil
}

func (c *Controller) forgetVolumes(ctx context.Context, node *corev1.Node, volumes []Volume) error {
	var names []corev1.UniqueVolumeName
	for _, v := range volumes {
		names = append(names, corev1.UniqueVolumeName(inUsePrefix(c.Driver)+v.Handle))
	}
	unlock, err := c.statusLocks.Lock(ctx, node.Name)
	if err != nil {
		return err
	}
	defer unlock()
	return c.Cluster.ForgetVolumesInUse(ctx, node.Name, names)
}

// evict does not use the Eviction API, because a disruption budget could block it for ever, and the pod cannot work.
func (c *Controller) evict(ctx context.Context, eviction Eviction) error {
	disruption := kube.Disruption{Reason: disruptionReason, Message: eviction.Reason}
	pod, err := c.Cluster.Disrupt(ctx, eviction.Pod, disruption)
	if err == nil && terminating(pod) {
		return nil
	}
	if err == nil {
		err = c.Cluster.DeletePod(ctx, pod, false)
	}
	if err != nil {
		return fmt.Errorf("evict pod %s: %w", podName(eviction.Pod), err)
	}
	c.Count(PodEvicted)
	c.Log.Warn("evicted", "pod", podName(pod), "reason", eviction.Reason)
	c.Cluster.Record(kube.Event{
		About: eviction.About, Warning: true, Reason: "Evicted", Subject: string(pod.UID),
		Message: eviction.Reason + ": deleted the pod, so that its successor mounts the volume afresh",
	})
	return nil
}

func (c *Controller) regrant(ctx context.Context, regrant Regrant) error {
	v, node := regrant.Volume, regrant.Node
	if err := c.storage.Regrant(ctx, v.Handle, regrant.Epoch); err != nil {
		return fmt.Errorf("grant volume %s again: %w", v, err)
	}
	c.Cluster.Record(kube.Event{
		About: Group{Volumes: []Volume{v}}.about(node), Reason: "Regranted",
		Subject: fmt.Sprint(v.Handle, regrant.Epoch),
		Message: fmt.Sprintf("node %q has the released volume %s again, for a new pod", node.Name, v),
	})
	return nil
}

func (c *Controller) restore(ctx context.Context, node *corev1.Node) error {
	if err := c.Cluster.RemoveTaint(ctx, node, TaintKey(c.Driver)); err != nil {
		return fmt.Errorf("remove the taint: %w", err)
	}
	c.Log.Info("node restored", "node", node.Name)
	c.Cluster.Record(kube.Event{
		About: kube.Refer(node), Reason: "NodeRestored",
		Message: fmt.Sprintf("node %q is back and clean: removed the taint %s", node.Name, TaintKey(c.Driver)),
	})
	return nil
}
