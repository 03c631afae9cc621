package failover

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/client-go/util/retry"

	"github.com/palisade-csi/palisade/internal/kube"
)

// PrepareUninstall refuses while any of the driver's volumes is attached, since nothing could detach it afterwards.
// Otherwise it removes the driver's taints.
func PrepareUninstall(ctx context.Context, client *kube.Client, driver string) error {
	held, err := attachedVolumes(ctx, client, driver)
	if err != nil {
		return err
	}
	if len(held) > 0 {
		return fmt.Errorf("not uninstalling, because volumes are still being used; stop their pods first:\n  %s",
			strings.Join(held, "\n  "))
	}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		nodes, err := client.Nodes.List(ctx)
		if err != nil {
			return fmt.Errorf("list the nodes: %w", err)
		}
		for _, node := range nodes {
			if !kube.HasTaint(node, TaintKey(driver)) {
				continue
			}
			if err := client.RemoveTaint(ctx, node, TaintKey(driver)); err != nil {
				return fmt.Errorf("remove the taint %s from node %s: %w", TaintKey(driver), node.Name, err)
			}
		}
		return nil
	})
}

func attachedVolumes(ctx context.Context, client *kube.Client, driver string) ([]string, error) {
	attachments, err := client.Attachments.List(ctx)
	if err != nil {
		return nil, fmt.Errorf("list the volume attachments: %w", err)
	}
	var held []string
	for _, attachment := range attachments {
		name := attachment.Spec.Source.PersistentVolumeName
		if attachment.Spec.Attacher != driver || name == nil {
			continue
		}
		line := fmt.Sprintf("volume %s on node %q", *name, attachment.Spec.NodeName)
		if pv, err := client.Volumes.Get(ctx, *name); err == nil && pv.Spec.ClaimRef != nil {
			line += fmt.Sprintf(" (claim %s/%s)", pv.Spec.ClaimRef.Namespace, pv.Spec.ClaimRef.Name)
		}
		held = append(held, line)
	}
	slices.Sort(held)
	return held, nil
}
