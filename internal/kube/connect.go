package kube

import (
	"errors"
	"fmt"

	"k8s.io/client-go/tools/clientcmd"
)

// ErrNotConfigured reports that there is neither a kubeconfig nor a pod's service account.
var ErrNotConfigured = errors.New("there is no kubeconfig: give --kubeconfig, or run this in a pod")

// Connect returns a client for the cluster that kubectl would use. Either argument may be empty.
func Connect(kubeconfig, context string) (*Client, error) {
	config, err := load(kubeconfig, context).ClientConfig()
	switch {
	case clientcmd.IsEmptyConfig(err):
		return nil, ErrNotConfigured
	case err != nil:
		return nil, fmt.Errorf("the kubeconfig: %w", err)
	}
	return New(config)
}

// CurrentNamespace returns the namespace that kubectl would use, or "" if there is no kubeconfig to say.
func CurrentNamespace(kubeconfig, context string) string {
	namespace, _, _ := load(kubeconfig, context).Namespace() // Connect reports a bad kubeconfig
	return namespace
}

func load(kubeconfig, context string) clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = kubeconfig, nil
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context})
}
