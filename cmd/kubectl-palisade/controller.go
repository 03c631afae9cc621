package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	controllerLabels = "app.kubernetes.io/name=palisade,app.kubernetes.io/component=controller"
	releaseLabel     = "app.kubernetes.io/instance"
	// probeTimeout is how long a pod has to answer before the next is tried.
	probeTimeout = 5 * time.Second
)

// controllerPod is the part of a Pod that the choice needs.
type controllerPod struct {
	Metadata struct {
		Namespace, Name   string
		Labels            map[string]string
		DeletionTimestamp string
	}
	Status struct {
		Phase      string
		Conditions []podCondition
	}
}

type podCondition struct{ Type, Status string }

func (p controllerPod) installation() string {
	return p.Metadata.Namespace + "/" + p.Metadata.Labels[releaseLabel]
}

func (p controllerPod) ready() bool {
	return p.Metadata.DeletionTimestamp == "" && slices.Contains(p.Status.Conditions, podCondition{"Ready", "True"})
}

func (p controllerPod) execArguments(flags, command []string) []string {
	where := []string{"exec", "--namespace=" + p.Metadata.Namespace, p.Metadata.Name, "--container=palisade"}
	return slices.Concat(where, flags, []string{"--"}, command)
}

// findController returns a pod that answers. The commands are needed most when a node has just died, and its pod
// then still counts as Ready.
func (k kubectl) findController(installation string) (controllerPod, error) {
	where := "--all-namespaces"
	if namespace, _, _ := strings.Cut(installation, "/"); namespace != "" {
		where = "--namespace=" + namespace
	}
	listing, err := k.output("get", "pods", where, "--selector="+controllerLabels, "--output=json")
	if err != nil {
		return controllerPod{}, err
	}
	pods, err := candidates(listing, installation)
	if err != nil {
		return controllerPod{}, err
	}
	// The last one needs no probe, and kubectl's own error says more than a failed probe would.
	last := len(pods) - 1
	if at := slices.IndexFunc(pods[:last], k.answers); at >= 0 {
		return pods[at], nil
	}
	return pods[last], nil
}

func (k kubectl) answers(pod controllerPod) bool {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	return k.commandContext(ctx, pod.execArguments(nil, []string{"palisade", "--version"})...).Run() == nil
}

// candidates returns the running pods of one installation, with the ready ones first.
// The others count too: no controller is ready while Ceph is down, and "doctor" must run then.
func candidates(listing []byte, installation string) ([]controllerPod, error) {
	var list struct{ Items []controllerPod }
	if err := json.Unmarshal(listing, &list); err != nil {
		return nil, fmt.Errorf("read kubectl's list of pods: %w", err)
	}
	var installations []string
	var ready, others []controllerPod
	for _, pod := range list.Items {
		if strings.Contains(installation, "/") && pod.installation() != installation {
			continue
		}
		installations = append(installations, pod.installation())
		if pod.ready() {
			ready = append(ready, pod)
		} else if pod.Status.Phase == "Running" {
			others = append(others, pod)
		}
	}
	slices.Sort(installations)
	installations = slices.Compact(installations)
	switch {
	case len(installations) == 0 && installation != "":
		return nil, usageError("--installation: no controller of Palisade's is in " + installation)
	case len(installations) == 0:
		return nil, errors.New("this cluster has no controller of Palisade's: check kubectl's context")
	case len(installations) > 1:
		return nil, usageError("Palisade is installed more than once, so give --installation with one of: " +
			strings.Join(installations, ", "))
	case len(ready)+len(others) == 0:
		return nil, fmt.Errorf(`no controller of %s is running: see "kubectl get pods -A -l %s"`,
			installations[0], controllerLabels)
	}
	return append(ready, others...), nil
}
