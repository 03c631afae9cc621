package main

import (
	"fmt"
	"slices"
	"strings"
)

// commands leaves out "setup", which needs an administrator's key, and those that would start a second driver in the pod.
var commands = []string{
	"status", "who", "release", "fence", "forget", "fences", "undelete", "adopt", "move-state", "doctor",
}

// kubectlFlags go to kubectl. Its --user and --cluster are left out, as the commands have flags like them.
var kubectlFlags = []string{"--kubeconfig", "--context", "--as", "--as-group"}

type usageError string

func (e usageError) Error() string { return string(e) }

type commandLine struct {
	kubectl      kubectl
	installation string
	// command is for the palisade program. It is "--help" or "--version" alone if the plugin is to answer.
	command []string
	watch   bool
}

// parse takes out the plugin's flags, wherever they are, and passes all else on. A flag library would have to know
// every flag of every controller's version.
func parse(arguments []string) (line commandLine, _ error) {
	var namespace, afterDashes []string
	if at := slices.Index(arguments, "--"); at >= 0 {
		arguments, afterDashes = arguments[:at], arguments[at:]
	}
	for at := 0; at < len(arguments); at++ {
		name, value, hasValue := splitFlag(arguments[at])
		if name != "--namespace" && name != "--installation" && !slices.Contains(kubectlFlags, name) {
			line.watch = line.watch || name == "--watch" || name == "-w"
			line.command = append(line.command, arguments[at])
			continue
		}
		if !hasValue && at+1 < len(arguments) {
			at++
			value = arguments[at]
		}
		switch {
		case value == "":
			return line, usageError(name + " needs a value")
		case name == "--namespace":
			namespace = []string{name + "=" + value}
		case name == "--installation":
			line.installation = value
		default:
			line.kubectl = append(line.kubectl, name+"="+value)
		}
	}
	switch first := append(line.command, "help")[0]; {
	case first == "help", first == "--help", first == "-h":
		line.command = []string{"--help"}
	case first == "version", first == "--version":
		line.command = []string{"--version"}
	case slices.Contains(commands, first):
		line.command = slices.Concat(line.command, namespace, afterDashes)
	default:
		return line, usageError(fmt.Sprintf("%q is not one of the commands: %s", first, strings.Join(commands, ", ")))
	}
	return line, nil
}

// splitFlag also turns each form of -n into --namespace.
func splitFlag(argument string) (name, value string, hasValue bool) {
	if rest, isShort := strings.CutPrefix(argument, "-n"); isShort {
		return "--namespace", strings.TrimPrefix(rest, "="), rest != ""
	}
	return strings.Cut(argument, "=")
}
