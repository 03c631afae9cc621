package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/volume"
)

const volumeHelp = `VOLUME is a claim or a pod, as NAME, NAMESPACE/NAME, pvc/NAME or pod/NAME. It may also be a PV,
an image or subvolume, a POOL/IMAGE or FILESYSTEM/SUBVOLUME, or a volume id.`

func whoCommand() *cobra.Command {
	var f operatorFlags
	cmd := &cobra.Command{
		Use:   "who VOLUME",
		Short: "Show who uses a volume, and what to do next",
		Long: `Show a volume's holders, pods, RBD lock and watchers or CephFS mounts, latest fences,
and what to do next.

` + volumeHelp,
		Example: `  palisade who default/data-db-0
  palisade who default/data-db-0 -o json | jq -r '.holders[].node'`,
		Args: cobra.ExactArgs(1), ValidArgsFunction: f.completion(completeVolumes(false)),
		RunE: func(cmd *cobra.Command, args []string) error {
			return f.show(cmd, func(a *admin.Admin) (fmt.Stringer, error) { return a.Who(cmd.Context(), args[0]) })
		},
	}
	f.register(cmd)
	return cmd
}

func doctorCommand() *cobra.Command {
	var f operatorFlags
	var scope admin.Scope
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check an installation, and say how to mend what is wrong",
		Long: `Check the monitors, the caps of the keys, the pools, the nodes, the fences, and each volume's
record against Ceph, and list the PVs of ceph-csi's that cannot move to Palisade. It changes nothing
in Ceph, and exits with 7 if it finds a failure.

Where a volume, a class or --filesystem is on CephFS, it also checks that filesystem, its MDS, the
manager and the caps for them.`,
		Example: `  palisade doctor
  palisade doctor --pool replicapool --user csi-rbd-node
  kubectl -n palisade-system exec ds/palisade-node -- palisade doctor --this-node`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			a, err := f.admin(cmd)
			err = errors.Join(err, cleanUsers("--user", scope.Users), cleanUsers("--node-user", scope.NodeUsers))
			for _, pool := range scope.Pools {
				err = errors.Join(err, volume.CheckWord("--pool", pool))
			}
			if scope.Filesystem != "" {
				err = errors.Join(err, volume.CheckWord("--filesystem", scope.Filesystem))
			}
			if err != nil {
				return err
			}
			doctor, err := a.Examine(cmd.Context(), scope)
			return errors.Join(err, f.print(cmd, a, doctor))
		},
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&scope.Pools, "pool", nil, "more pools to check, such as that of a class with no volumes yet")
	flags.StringVar(&scope.Filesystem, "filesystem", os.Getenv("PALISADE_SHARED_FILESYSTEM"),
		"CephFS filesystem to check, beside those of the volumes and classes ($PALISADE_SHARED_FILESYSTEM)")
	flags.StringSliceVar(&scope.Users, "user", nil,
		"Ceph users whose caps to check, with an administrator's key; by default client.palisade*")
	flags.StringSliceVar(&scope.NodeUsers, "node-user", nil,
		"like --user, for the nodes' users, if their names do not end in -node")
	flags.BoolVar(&scope.ThisNode, "this-node", false,
		"also check this machine's data paths and programs, loading kernel modules as a node plugin would")
	f.register(cmd)
	return cmd
}

// cleanUsers takes "client." off each name, and checks what is left.
func cleanUsers(flag string, users []string) (err error) {
	for i, user := range users {
		users[i] = strings.TrimPrefix(user, "client.")
		err = errors.Join(err, volume.CheckWord(flag, users[i]))
	}
	return err
}
