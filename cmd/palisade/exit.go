package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/volume"
)

const exitCodesHelp = `Exit codes:
  0  done
  1  any other failure
  2  bad arguments, flags or files
  3  no such volume, node or client
  4  refused, or not confirmed
  5  Ceph or Vault does not answer
  6  Ceph refuses the key, or Vault the token
  7  doctor found a failure`

var exitCodes = map[volume.Kind]int{
	volume.ErrInvalid:         2,
	volume.ErrNotFound:        3,
	volume.ErrRefused:         4,
	volume.ErrExists:          4,
	volume.ErrBusy:            4,
	volume.ErrUnavailable:     5,
	volume.ErrDenied:          6,
	volume.ErrUnauthenticated: 6,
}

func exitCode(err error) int {
	if errors.Is(err, admin.ErrUnhealthy) {
		return 7
	}
	return max(exitCodes[volume.KindOf(err)], 1)
}

// execute runs the command line. An error from before the command has started is a usage error.
func execute(root *cobra.Command) error {
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		started = err == nil
		return err
	}
	cmd, err := root.ExecuteC()
	switch {
	case err == nil:
		return nil
	case !started:
		return volume.ErrInvalid.Errorf("%w\nSee \"%s --help\".", err, cmd.CommandPath())
	case root.Context().Err() != nil && errors.Is(err, volume.ErrUnavailable):
		return errors.New("interrupted")
	}
	return err
}
