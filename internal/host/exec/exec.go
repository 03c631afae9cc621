// Package exec runs the few programs that the node plugin needs.
package exec

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"github.com/palisade-csi/palisade/internal/volume"
)

// Packages holds the Debian package of each program.
var Packages = map[string]string{
	"mount": "mount", "modprobe": "kmod", "ceph-fuse": "ceph-fuse", "cryptsetup": "cryptsetup-bin",
	"mkfs.ext4": "e2fsprogs", "e2fsck": "e2fsprogs", "resize2fs": "e2fsprogs",
	"mkfs.xfs": "xfsprogs", "xfs_growfs": "xfsprogs",
}

// Need returns an error that names the program if it is missing.
func Need(program string) error {
	if _, err := exec.LookPath(program); err != nil {
		return volume.ErrRefused.Errorf("this node lacks %s: install the package %s where the node plugin runs",
			program, Packages[program])
	}
	return nil
}

// Run runs a program to its end, with no shell. A failure's error holds its output.
func Run(program string, arguments ...string) error {
	_, err := Output(program, arguments...)
	return err
}

// Output is Run, but also returns all that the program printed, even if it failed.
func Output(program string, arguments ...string) (string, error) {
	return run(Input{}, program, arguments)
}

// Input is what a program gets beside its arguments, which anybody on the node can read.
type Input struct {
	// Text is its standard input.
	Text string
	// Env is added to its environment.
	Env []string
}

// Feed is Run with an input.
func Feed(input Input, program string, arguments ...string) error {
	_, err := run(input, program, arguments)
	return err
}

func run(input Input, program string, arguments []string) (string, error) {
	if err := Need(program); err != nil {
		return "", err
	}
	// It dies with the plugin, so that it cannot outlive the mapping that it works on.
	// That signal is tied to the parent's thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd := exec.Command(program, arguments...) //nolint:noctx // half a mkfs or fsck is worse than a late one
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.Stdin, cmd.Env = strings.NewReader(input.Text), append(os.Environ(), input.Env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w: %.2000s", program, err, bytes.Join(bytes.Fields(output), []byte(" ")))
	}
	return string(output), err
}

// ExitCode returns the exit code in an error of Run: 0 for nil, and -1 if the program did not exit.
func ExitCode(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	if err != nil {
		return -1
	}
	return 0
}
