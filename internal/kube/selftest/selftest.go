// Package selftest is what "helm test" runs: it makes a PVC, writes to it on one node, reads it on another, and
// deletes it.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	cleanupTimeout = time.Minute
	pollInterval   = 500 * time.Millisecond
)

// Config says where the test runs.
type Config struct {
	Client *kube.Client
	// Pod is the pod that the test runs in. The pods that write and read are copies of it.
	Namespace, Pod string
	StorageClass   string
	// Timeout bounds the test without its cleanup.
	Timeout time.Duration
	Out     io.Writer
}

type test struct {
	Config
	self *corev1.Pod
	pods kube.Resource[*corev1.Pod]
	pvcs kube.Resource[*corev1.PersistentVolumeClaim]
}

// Run runs the test, and deletes what it made whatever the result.
func Run(ctx context.Context, config Config) error {
	t := &test{
		Config: config,
		pods:   config.Client.Pods.In(config.Namespace),
		pvcs:   config.Client.Claims.In(config.Namespace),
	}
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	if err := t.awaitDriver(ctx); err != nil {
		return fmt.Errorf("the driver is not ready: %w", err)
	}
	err := t.writeAndRead(ctx)

	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	if cleanupErr := t.cleanUp(ctx); cleanupErr != nil {
		return errors.Join(err, fmt.Errorf("cleaning up failed: %w", cleanupErr))
	}
	t.say("deleted the claim and its volume")
	return err
}

func (t *test) say(format string, args ...any) {
	_, _ = fmt.Fprintf(t.Out, "ok: "+format+"\n", args...)
}

func (t *test) writeAndRead(ctx context.Context) error {
	if err := create(ctx, t.pvcs, t.pvc()); err != nil {
		return fmt.Errorf("making the claim failed: %w", err)
	}
	first, err := t.runPod(ctx, t.worker(WriteStep))
	if err != nil {
		return fmt.Errorf("writing to a new volume failed: %w", err)
	}
	t.say("wrote to a new volume on node %s", first)

	// The scheduler knows best whether there is another node: it weighs taints, cordons and the volume's topology.
	second, err := t.runPod(ctx, avoiding(first, t.worker(ReadStep)))
	if refusal, ok := errors.AsType[unschedulableError](err); ok {
		t.say("the volume stays on its node, as no other can take the pod: %s", refusal)
		second, err = t.runPod(ctx, t.worker(ReadStep))
	}
	if err != nil {
		return fmt.Errorf("reading what node %s wrote failed: %w", first, err)
	}
	t.say("read the same data on node %s", second)
	return nil
}

// unschedulableError is the scheduler's reason for placing a pod nowhere.
type unschedulableError string

func (e unschedulableError) Error() string { return string(e) }

// runPod runs a pod to its end, deletes it, and returns its node. If a pod that has an affinity fits on no node,
// runPod does not wait, and returns an unschedulableError.
func (t *test) runPod(ctx context.Context, wanted *corev1.Pod) (string, error) {
	if err := create(ctx, t.pods, wanted); err != nil {
		return "", err
	}
	var pod *corev1.Pod
	var refusal string
	var pvcErr error
	err := await(ctx, func() error {
		var err error
		pod, err = t.pods.Get(ctx, wanted.Name)
		if err != nil {
			return err
		}
		if pod.Spec.NodeName == "" && t.pvcRefused(ctx) {
			pvcErr = errors.New("the driver refuses the claim")
			return nil
		}
		if wanted.Spec.Affinity != nil {
			refusal = schedulerRefusal(pod)
		}
		if refusal != "" || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
			return nil
		}
		return errors.New(describe(pod))
	})
	if err := errors.Join(err, pvcErr); err != nil {
		warnings, listErr := t.warnings(ctx, wanted.Name)
		return "", errors.Join(err, listErr, quote(warnings))
	}
	if err := remove(ctx, t.self, t.pods, pod.Name); err != nil {
		return "", err
	}
	switch {
	case refusal != "":
		return "", unschedulableError(refusal)
	case pod.Status.Phase == corev1.PodFailed:
		return "", errors.New(describe(pod))
	}
	return pod.Spec.NodeName, nil
}

func (t *test) cleanUp(ctx context.Context) error {
	pvc, err := t.pvcs.Get(ctx, t.Pod)
	if apierrors.IsNotFound(err) || err == nil && !ownedBy(t.self, pvc) {
		return nil
	}
	err = errors.Join(err,
		remove(ctx, t.self, t.pods, t.workerName(WriteStep)),
		remove(ctx, t.self, t.pods, t.workerName(ReadStep)),
		remove(ctx, t.self, t.pvcs, t.Pod))
	if err != nil || pvc.Spec.VolumeName == "" {
		return err
	}
	return await(ctx, func() error {
		_, err := t.Client.Volumes.Get(ctx, pvc.Spec.VolumeName)
		if err == nil {
			return fmt.Errorf(`the volume is still there: see "kubectl describe pv %s"`, pvc.Spec.VolumeName)
		}
		return ignoreNotFound(err)
	})
}

// create waits while an object of the same name exists. An interrupted run left it, and Kubernetes is deleting it.
func create[T kube.Object](ctx context.Context, resource kube.Resource[T], object T) error {
	var result error
	err := await(ctx, func() error {
		result = resource.Create(ctx, object)
		if apierrors.IsAlreadyExists(result) {
			return result
		}
		return nil
	})
	if err != nil {
		return err
	}
	return result
}

// remove deletes an object, if there is one and it is the owner's, and waits until it is gone.
func remove[T kube.Object](ctx context.Context, owner *corev1.Pod, resource kube.Resource[T], name string) error {
	return await(ctx, func() error {
		object, err := resource.Get(ctx, name)
		if err == nil && !ownedBy(owner, object) {
			return nil
		}
		if err == nil {
			err = resource.ForceDelete(ctx, object)
		}
		if err == nil {
			return fmt.Errorf("%s is still being deleted", name)
		}
		return ignoreNotFound(err)
	})
}

// ignoreNotFound is for errors of the API server, which have no volume.Kind.
func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// await repeats check until it returns nil. When time is up, it returns the last error.
func await(ctx context.Context, check func() error) error {
	var lastErr error
	for {
		err := check()
		if err == nil {
			return nil
		}
		// A check that the deadline cut short says nothing about the cause.
		if lastErr == nil || ctx.Err() == nil {
			lastErr = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("gave up waiting: %w", lastErr)
		case <-time.After(pollInterval):
		}
	}
}
