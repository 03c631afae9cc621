package admin

import (
	"context"
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

const (
	// nodeSuffix ends the name of the nodes' user, in setup as in Rook.
	nodeSuffix = "-node"
	nodePods   = "app.kubernetes.io/name=palisade,app.kubernetes.io/component=node"
	nodeKeyFix = `give the nodes the key that "palisade setup" makes for them, in the Helm value ceph.nodeSecret`
)

// nodeUserName also matches the generation that Rook adds when it rotates a key.
var nodeUserName = regexp.MustCompile(nodeSuffix + `(\.[0-9]+)?$`)

// isForNodes reports whether a user is the nodes', which need not remove blocklist entries.
func (d *Doctor) isForNodes(user string) bool {
	return nodeUserName.MatchString(user) || slices.Contains(d.NodeUsers, user)
}

func strongNodeKey(whose string) Finding {
	return finding(Warning, whose+" can remove blocklist entries, so a node can lift its own fence", nodeKeyFix)
}

// checkNodeKey warns where the nodes have the controllers' key. CheckCaps has tried any key that is only theirs.
func checkNodeKey(ctx context.Context, d *Doctor) error {
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	if secret := d.secretOf(ctx, nodePods); secret != "" {
		if secret == d.secretOf(ctx, controllerPods) {
			d.add(strongNodeKey(fmt.Sprintf("the nodes have the controller's Secret %s, whose key", secret)))
		}
		return nil
	}
	// Without Kubernetes, only an administrator's list of the driver's users can tell.
	found := filter(d.accounts, func(a checkedAccount) bool { return a.Caps != nil && isDriversUser(a.User) })
	hasNodeKey := slices.ContainsFunc(d.accounts, func(a checkedAccount) bool { return d.isForNodes(a.User) })
	if len(d.Users) == 0 && len(found) > 0 && !hasNodeKey {
		d.add(strongNodeKey(fmt.Sprintf("no user is named like the nodes', and client.%s", found[0].User)))
	}
	return nil
}

// secretOf returns the Secret with the key of this driver's pods that have those labels, or "" if it cannot tell.
func (d *Doctor) secretOf(ctx context.Context, labels string) string {
	if d.Kube == nil {
		return ""
	}
	pods, _ := d.Kube.Pods.Labelled(labels).List(ctx) // a node plugin's account may not list pods
	for _, pod := range filter(pods, d.runsDriver) {
		for _, v := range pod.Spec.Volumes {
			if v.Name == "credentials" && v.Secret != nil {
				return pod.Namespace + "/" + v.Secret.SecretName
			}
		}
	}
	return ""
}

// runsDriver tells this driver's pods from those of another release.
func (d *Doctor) runsDriver(pod *corev1.Pod) bool {
	driver := corev1.EnvVar{Name: "PALISADE_DRIVER_NAME", Value: d.DriverName}
	return slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		return slices.Contains(c.Env, driver)
	})
}
