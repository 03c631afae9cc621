package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// kubectl is the flags that say which cluster to reach, and as whom.
type kubectl []string

func (k kubectl) command(arguments ...string) *exec.Cmd {
	return k.commandContext(context.Background(), arguments...)
}

func (k kubectl) commandContext(ctx context.Context, arguments ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "kubectl", slices.Concat(k, arguments)...)
}

func (k kubectl) output(arguments ...string) ([]byte, error) {
	out, err := k.command(arguments...).Output()
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		return nil, fmt.Errorf("kubectl %s: %s", arguments[0], strings.TrimSpace(string(exit.Stderr)))
	}
	return out, err
}

// currentNamespace is "" where kubectl has no context, as in a pod. Names then need their namespace.
func (k kubectl) currentNamespace() string {
	out, err := k.output("config", "view", "--minify", "--output=jsonpath={.contexts[0].context.namespace}")
	if err != nil {
		return ""
	}
	return cmp.Or(string(out), "default")
}
