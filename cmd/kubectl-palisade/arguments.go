package main

import (
	"fmt"
	"slices"
	"strings"
)

// commands leaves out "setup", which needs an administrator's key, and those that would start a second driver in the pod.
var commands = []string{
	"status", "who", "release", "fence", "forget", "fences", "undelete", "adopt", "move-state", "doctor", "keys",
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
}

// parse takes out the plugin's flags, wherever they are, and passes all else on in its order. A flag library would have
// to know every flag of every controller's version.
func parse(arguments []string) (line commandLine, _ error) {
	var namespace, afterDashes []string
	if at := slices.Index(arguments, "--"); at >= 0 {
		arguments, afterDashes = arguments[:at], arguments[at:]
	}
	for at := 0; at < len(arguments); at++ {
		name, value, hasValue := splitFlag(arguments[at])
		earlyNamespace := name == "--namespace" && len(line.command) == 0
		if !earlyNamespace && name != "--installation" && !slices.Contains(kubectlFlags, name) {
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
		case earlyNamespace:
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
		// The namespace goes first, where no flag that lacks its value can swallow it.
		line.command = slices.Concat(line.command[:1], namespace, line.command[1:], afterDashes)
	default:
		return line, usageError(fmt.Sprintf("%q is not one of the commands: %s", first, strings.Join(commands, ", ")))
	}
	return line, nil
}

// mayAsk reports whether the command can ask for confirmation, and so needs the user's input.
func (line commandLine) mayAsk() bool {
	has := func(words ...string) bool {
		return slices.ContainsFunc(line.command[1:], func(word string) bool { return slices.Contains(words, word) })
	}
	switch line.command[0] {
	case "status", "who", "doctor", "adopt":
		return false
	case "keys":
		return has("rotate") && !has("--yes", "-y", "--dry-run")
	case "fences":
		return has("--prune", "--prune=true") && !has("--yes", "-y", "--dry-run")
	}
	return !has("--yes", "-y", "--dry-run")
}

// splitFlag also turns each form of -n into --namespace.
func splitFlag(argument string) (name, value string, hasValue bool) {
	if rest, isShort := strings.CutPrefix(argument, "-n"); isShort {
		return "--namespace", strings.TrimPrefix(rest, "="), rest != ""
	}
	return strings.Cut(argument, "=")
}
