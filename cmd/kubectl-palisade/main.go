// Command kubectl-palisade is "kubectl palisade": it runs the operator's commands in a controller's pod.
//
// It leaves the API to kubectl, so it logs in wherever kubectl can, and needs no Ceph library.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"

	"golang.org/x/term"

	"github.com/palisade-csi/palisade/internal/release"
)

// version can be replaced by the linker.
var version = release.Version

const usage = `Run Palisade's commands in its controller's pod.

Usage:
  kubectl palisade COMMAND [ARGUMENTS] [FLAGS]

Commands:
  status       List the volumes with their holders, and the nodes
  who          Show who uses a volume, and what to do next
  release      Fence a volume's holder, so that another node can have it
  fence        Release every volume that a node holds
  forget       Retire a node that will not come back
  fences       List the fenced clients
  undelete     Bring back a deleted volume that is still retained
  adopt        Move a claim from ceph-csi to Palisade, or back
  move-state   Take over the volumes of another state pool
  keys         Rotate or export the keys of encrypted volumes
  doctor       Check the installation

Flags:
  -n, --namespace NAME           namespace of the claim or pod; by default the context's
      --installation NAMESPACE   which Palisade, or NAMESPACE/RELEASE, if the cluster has several
      --kubeconfig, --context, --as, --as-group   as for kubectl
      --version                  print this plugin's version

"kubectl palisade COMMAND --help" has the command's own flags.
`

// Exit codes, as the palisade program uses them.
const (
	failed   = 1
	badUsage = 2
)

func main() {
	err := run(os.Args[1:])
	if remote, said := errors.AsType[remoteExit](err); said {
		os.Exit(int(remote))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "kubectl palisade:", err)
		if errors.As(err, new(usageError)) {
			os.Exit(badUsage)
		}
		os.Exit(failed)
	}
}

// remoteExit is the exit code of a command that has already said what went wrong.
type remoteExit int

func (code remoteExit) Error() string { return fmt.Sprintf("exit code %d", int(code)) }

func run(arguments []string) error {
	line, err := parse(arguments)
	switch {
	case err != nil:
		return err
	case line.command[0] == "--help":
		fmt.Print(usage)
		return nil
	case line.command[0] == "--version":
		fmt.Println("kubectl-palisade version", version)
		return nil
	}
	pod, err := line.kubectl.findController(line.installation)
	if err != nil {
		return err
	}
	return runIn(pod, line)
}

func runIn(pod controllerPod, line commandLine) error {
	// Older controllers ignore these variables, and would refuse flags.
	remote := []string{"env", "PALISADE_NAMESPACE=" + line.kubectl.currentNamespace(), "PALISADE_OPERATOR=" + operator()}
	flags := []string{"--stdin"}
	interactive := term.IsTerminal(int(os.Stdin.Fd())) && term.IsTerminal(int(os.Stdout.Fd()))
	if interactive {
		flags = append(flags, "--tty")
	}
	// Without a terminal, the end of its input is the only sign to the command that kubectl has gone, as at Ctrl-C.
	// So it gets a pipe that stays open until then. That also leaves a script's own input unread.
	tiedToInput := !interactive && !line.mayAsk()
	if tiedToInput {
		remote = append(remote, "PALISADE_STOP_AT_EOF=true")
	}
	remote = append(append(remote, "palisade"), line.command...)

	command := line.kubectl.command(pod.execArguments(flags, remote)...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	if !tiedToInput {
		command.Stdin = os.Stdin
	} else if _, err := command.StdinPipe(); err != nil {
		return err
	}
	err := command.Run()
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		return remoteExit(max(exit.ExitCode(), failed))
	}
	return err
}

// operator names the person for the fence ledger, which would otherwise name the pod.
func operator() string {
	host, _ := os.Hostname()
	if account, err := user.Current(); err == nil {
		return account.Username + "@" + host
	}
	return "an operator on " + host
}
