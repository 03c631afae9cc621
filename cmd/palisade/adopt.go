package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/cephcsi"
)

func adoptCommand() *cobra.Command {
	var f operatorFlags
	var request cephcsi.AdoptRequest
	var secret string
	cmd := &cobra.Command{
		Use:   "adopt [NAMESPACE/]CLAIM",
		Short: "Move a claim that is not in use from ceph-csi to Palisade, or back",
		Long: `Move a claim that is not in use from ceph-csi to Palisade. No data is copied, and the claim stays as
it is: its PV is replaced by one of the same name and handle.

If it is interrupted, run it again to finish, or with --undo to go back.`,
		Example: `  palisade adopt default/data-db-0 --dry-run
  palisade adopt default/data-db-0
  palisade adopt default/data-db-0 --undo`,
		Args: cobra.ExactArgs(1), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			request.PVC = args[0]
			return f.show(cmd, func(a *admin.Admin) (fmt.Stringer, error) {
				return a.Adopt(cmd.Context(), request, secret)
			})
		},
	}
	cmd.Flags().BoolVar(&request.DryRun, "dry-run", false, "make every check, and change nothing")
	cmd.Flags().BoolVar(&request.Undo, "undo", false, "give an adopted claim back to ceph-csi")
	cmd.Flags().StringVar(&secret, "secret", "",
		"Secret with an encrypted volume's passphrase, as [NAMESPACE/]NAME; by default the PV's node-stage Secret")
	f.register(cmd)
	return cmd
}
