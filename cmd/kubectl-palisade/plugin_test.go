package main

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	for arguments, want := range map[string]string{
		"":                                   "[--help] []",
		"version":                            "[--version] []",
		"who db --help":                      "[who db --help] []",
		"-n shop who db":                     "[who --namespace=shop db] []",
		"who -nshop db -o json":              "[who -nshop db -o json] []",
		"-nshop release db --reason":         "[release --namespace=shop db --reason] []",
		"release db --reason -nfs":           "[release db --reason -nfs] []",
		"-n=shop who -- --as":                "[who --namespace=shop -- --as] []",
		"release db --node n1 --context lab": "[release db --node n1] [--context=lab]",
		"--kubeconfig=a=b doctor --user x --as y": "[doctor --user x] [--kubeconfig=a=b --as=y]",
	} {
		line, err := parse(strings.Fields(arguments))
		if got := fmt.Sprint(line.command, line.kubectl); err != nil || got != want {
			t.Errorf("%q gives %s and %v, want %s", arguments, got, err, want)
		}
	}
	if line, _ := parse([]string{"status", "--installation", "a/b"}); line.installation != "a/b" {
		t.Errorf("got %+v", line)
	}
}

func TestParseRefuses(t *testing.T) {
	for arguments, want := range map[string]string{
		"controller":        "not one of the commands",
		"setup":             "not one of the commands",
		"--yes release db":  "not one of the commands",
		"-n":                "--namespace needs a value",
		"status --context=": "--context needs a value",
	} {
		if _, err := parse(strings.Fields(arguments)); !errors.As(err, new(usageError)) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", arguments, err, want)
		}
	}
}

func TestOnlyACommandThatCanAskGetsTheInput(t *testing.T) {
	for arguments, want := range map[string]bool{
		"release db": true, "fences --prune": true, "release db -y": false, "undelete db --dry-run": false,
		"fences": false, "status -wojson": false,
	} {
		if line, err := parse(strings.Fields(arguments)); err != nil || line.mayAsk() != want {
			t.Errorf("%q: want %t, and got the error %v", arguments, want, err)
		}
	}
}

func TestTheHelpListsEveryCommand(t *testing.T) {
	for _, command := range commands {
		if !strings.Contains(usage, "\n  "+command+" ") {
			t.Errorf("the help lacks %s", command)
		}
	}
}

func TestCandidates(t *testing.T) {
	pod := func(name, release, phase, ready string) string {
		return fmt.Sprintf(`{"metadata": {"namespace": "ns", "name": %q, "labels": {%q: %q}},
			"status": {"phase": %q, "conditions": [{"type": "Ready", "status": %q}]}}`, name, releaseLabel, release, phase, ready)
	}
	pending, unready := pod("pending", "a", "Pending", "False"), pod("unready", "a", "Running", "False")
	ready, other := pod("ready", "a", "Running", "True"), pod("other", "b", "Running", "True")
	for _, test := range []struct {
		pods               []string
		installation, want string
	}{
		{[]string{pending, unready, ready}, "", "[ready unready] <nil>"},
		{[]string{ready, other}, "ns/b", "[other] <nil>"},
		{[]string{ready, other}, "ns", "one of: ns/a, ns/b"},
		{[]string{pending, other}, "", "one of: ns/a, ns/b"},
		{[]string{pending}, "", "no controller of ns/a is running"},
		{[]string{ready}, "ns/c", "is in ns/c"},
		{nil, "", "this cluster has no controller"},
	} {
		pods, err := candidates([]byte(`{"items": [`+strings.Join(test.pods, ",")+`]}`), test.installation)
		var names []string
		for _, pod := range pods {
			names = append(names, pod.Metadata.Name)
		}
		if got := fmt.Sprint(names, err); !strings.Contains(got, test.want) {
			t.Errorf("got %s, want %s", got, test.want)
		}
	}
}
