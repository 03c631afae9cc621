package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

const reasonHelp = "why, for the ledger"

func releaseCommand() *cobra.Command {
	var f changeFlags
	var node, client, reason string
	cmd := &cobra.Command{
		Use:   "release VOLUME",
		Short: "Fence a volume's holder, so that another node can have it",
		Long: `Fence a volume's holder, so that another node can have it. What the holder has fsynced is kept,
and it can write nothing more. Its node is refused the volume until its pod there is deleted.

A client that is not Palisade's is fenced only when --client names it.

` + volumeHelp,
		Example: `  palisade release default/data-db-0 --dry-run
  palisade release default/data-db-0 --reason "node-1 hangs"
  palisade release default/data-db-0 --client 10.0.0.7:0/1454419385`,
		Args: cobra.ExactArgs(1), ValidArgsFunction: f.completion(completeVolumes(false)),
		RunE: func(cmd *cobra.Command, args []string) error {
			// An empty variable in a script must not widen the fence to every holder.
			if cmd.Flags().Changed("node") && node == "" {
				return volume.ErrInvalid.Errorf("--node is empty")
			}
			if !cmd.Flags().Changed("client") {
				return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) {
					return a.Release(cmd.Context(), args[0], node, reason)
				})
			}
			address, err := entity.ParseAddress(client)
			if err == nil {
				err = address.CheckSingle()
			}
			if err != nil {
				return volume.ErrInvalid.Errorf("--client: %w", err)
			}
			return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) {
				return a.ReleaseClient(cmd.Context(), args[0], address, reason)
			})
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&node, "node", "", "fence only this node, of a volume that has several holders")
	flags.StringVar(&client, "client", "", "fence the foreign client of this address, in place of the holder")
	flags.StringVar(&reason, "reason", "", reasonHelp)
	cmd.MarkFlagsMutuallyExclusive("node", "client")
	f.register(cmd)
	return cmd
}

func fenceCommand() *cobra.Command {
	var f changeFlags
	var reason string
	cmd := &cobra.Command{
		Use:   "fence NODE",
		Short: "Release every volume that a node holds",
		Long:  "Release every volume that a node holds. Only those mappings are fenced, never the whole host.",
		Example: `  palisade fence node-1 --dry-run
  palisade fence node-1 --yes --reason "rack 4 has lost its network"`,
		Args: cobra.ExactArgs(1), ValidArgsFunction: f.completion(completeNodes),
		RunE: func(cmd *cobra.Command, args []string) error {
			return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) {
				return a.FenceNode(cmd.Context(), args[0], reason)
			})
		},
	}
	cmd.Flags().StringVar(&reason, "reason", "", reasonHelp)
	f.register(cmd)
	return cmd
}

func forgetCommand() *cobra.Command {
	var f changeFlags
	var reason string
	cmd := &cobra.Command{
		Use:   "forget NODE",
		Short: "Retire a node that will not come back",
		Long: `Retire a node that will not come back: fence what it still holds, and remove its heartbeat and its
place in the volumes' records. Its fences stay. A node that sends heartbeats is refused.`,
		Example: `  palisade forget node-1 --dry-run
  palisade forget node-1 --reason scrapped`,
		Args: cobra.ExactArgs(1), ValidArgsFunction: f.completion(completeNodes),
		RunE: func(cmd *cobra.Command, args []string) error {
			return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) {
				return a.Forget(cmd.Context(), args[0], reason)
			})
		},
	}
	cmd.Flags().StringVar(&reason, "reason", "", reasonHelp)
	f.register(cmd)
	return cmd
}

func fencesCommand() *cobra.Command {
	var f changeFlags
	var prune bool
	cmd := &cobra.Command{
		Use:   "fences",
		Short: "List the fenced clients, or prune those that are proved gone",
		Long: `List the ledger of fenced clients, and whether each is on Ceph's blocklist.

Controllers prune a fence a day after proof that its client is gone: its node has booted since, or
has torn the mapping down.

--prune lifts at once the fences of clients whose node has booted since, and those whose day is over.
It also drops the records of controllers' connections that are blocklisted.`,
		Example: `  palisade fences
  palisade fences --prune --dry-run`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if prune {
				return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) { return a.Prune(cmd.Context()) })
			}
			return f.show(cmd, func(a *admin.Admin) (fmt.Stringer, error) { return a.Fences(cmd.Context()) })
		},
	}
	cmd.Flags().BoolVar(&prune, "prune", false,
		"remove the entries that are proved gone from the ledger and the blocklist")
	f.register(cmd)
	return cmd
}

func undeleteCommand() *cobra.Command {
	var f changeFlags
	var options admin.UndeleteOptions
	cmd := &cobra.Command{
		Use:   "undelete VOLUME",
		Short: "Bring back a deleted volume that is still retained, and print its PV",
		Long: `Bring back a deleted volume that its class's retainFor, or a snapshot, has kept, and print a PV
that is reserved for its old claim. "palisade status" lists such volumes.

` + volumeHelp,
		Example: `  palisade undelete default/data-db-0 --dry-run
  palisade undelete default/data-db-0 --yes | kubectl apply -f -`,
		Args: cobra.ExactArgs(1), ValidArgsFunction: f.completion(completeVolumes(true)),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := options.Check(); err != nil {
				return err
			}
			return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) {
				return a.Undelete(cmd.Context(), args[0], options)
			})
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Image, "image", "", "new name for the image and the PV, if the old one is taken")
	flags.StringVar(&options.StorageClass, "storage-class", "palisade", "class of the PV")
	flags.StringVar((*string)(&options.AccessMode), "access-mode", "",
		"access mode of the PV; by default ReadWriteOnce, ReadWriteMany for a volume created so, "+
			"or ReadOnlyMany for a view of a CephFS snapshot")
	flags.BoolVar(&options.Block, "block", false, "the claim has volumeMode: Block")
	flags.StringVar(&options.Secret, "secret", "",
		"Secret with an encrypted volume's passphrase or token, as [NAMESPACE/]NAME")
	f.register(cmd)
	return cmd
}

func moveStateCommand() *cobra.Command {
	var f changeFlags
	var pool, cluster string
	cmd := &cobra.Command{
		Use:   "move-state --from POOL [VOLUME]",
		Short: "Take over the volumes, fences and tables of another state pool",
		Long: `Take over the volumes, fences and tables of another state pool. Give the drivers their new state pool
first: they refuse the old pool's volumes until this has run, and running pods go on.

With a VOLUME, only that one moves, as from one Kubernetes cluster to another. It must not be attached.

` + volumeHelp,
		Example: `  palisade move-state --from rbd --state-pool fast --dry-run
  palisade move-state --from rbd --state-pool fast rbd/pvc-1f0c`,
		Args: cobra.MaximumNArgs(1), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			// An empty variable in a script must not widen the move to every volume.
			if slices.Contains(args, "") {
				return volume.ErrInvalid.Errorf("VOLUME is empty")
			}
			if err := volume.CheckWord("--from", pool); err != nil {
				return err
			}
			return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) {
				return a.MoveState(cmd.Context(), cluster, pool, strings.Join(args, ""))
			})
		},
	}
	cmd.Flags().StringVar(&pool, "from", "", "the old state pool")
	cmd.Flags().StringVar(&cluster, "from-cluster", "", "its clusterID, if that is not the new state pool's")
	f.register(cmd)
	return cmd
}

func setupCommand() *cobra.Command {
	var f changeFlags
	var wanted admin.Installation
	cmd := &cobra.Command{
		Use:   "setup",
		Short: "Prepare a pool and least-privilege keys, and print the Helm values",
		Long: `Create the pools and the Ceph users that are missing, and print the chart's values. The nodes get a
user of their own, which cannot remove a blocklist entry. It needs an administrator's key, never
takes a cap away, and never prints a key.`,
		Example: `  palisade setup --pool kubernetes --dry-run
  palisade setup --pool kubernetes --secret-file secret.yaml >values.yaml
  palisade setup --pool kubernetes --filesystem cephfs >values.yaml`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("filesystem") && wanted.Filesystem == "" {
				return volume.ErrInvalid.Errorf("--filesystem is empty")
			}
			wanted.User = strings.TrimPrefix(wanted.User, "client.")
			wanted.NodeUser = strings.TrimPrefix(wanted.NodeUser, "client.")
			if cmd.Flags().Changed("node-user") && wanted.NodeUser == "" {
				return volume.ErrInvalid.Errorf("--node-user is empty: for one key, give the name of --user")
			}
			a, err := f.admin(cmd)
			if err := errors.Join(wanted.Check(), err); err != nil {
				return err
			}
			plan, err := a.Setup(cmd.Context(), wanted)
			if err != nil {
				return err
			}
			return f.carryOut(cmd, a, plan)
		},
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&wanted.Pools, "pool", []string{"rbd"},
		"pools for volumes; the first is that of the chart's classes and of the driver's state")
	flags.StringVar(&wanted.Filesystem, "filesystem", "", "existing CephFS filesystem for ReadWriteMany claims")
	flags.StringVar(&wanted.User, "user", "palisade", "Ceph user for the controllers")
	flags.StringVar(&wanted.NodeUser, "node-user", "",
		"Ceph user for the nodes; by default USER-node, and the name of --user gives them its key")
	flags.StringVar(&wanted.KeyType, "key-type", "",
		"aes or aes256k, which krbd can use only from Linux 7.0; by default the type that the cluster prefers")
	flags.StringVar(&wanted.SecretFile, "secret-file", "",
		"new file to write the users' keys to, as Kubernetes Secrets")
	f.register(cmd)
	return cmd
}
