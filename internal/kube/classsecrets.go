package kube

import (
	"context"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// SecretFor returns the Secret that a class names for a kind of call, such as "node-stage".
// It returns false if there is none, or if that is a template, which each claim fills in differently.
func (c Class) SecretFor(call string) (types.NamespacedName, bool) {
	key := "csi.storage.k8s.io/" + call + "-secret-name"
	secret := types.NamespacedName{Namespace: c.Parameters[key+"space"], Name: c.Parameters[key]}
	return secret, secret.Name != "" && secret.Namespace != "" && !strings.Contains(secret.String(), "${")
}

// ReadSecret returns the keys and values of a Secret.
func (c *Client) ReadSecret(ctx context.Context, name types.NamespacedName) (map[string]string, error) {
	secret, err := c.Secrets.In(name.Namespace).Get(ctx, name.Name)
	if err != nil {
		return nil, err
	}
	values := map[string]string{}
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}
