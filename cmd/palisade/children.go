package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	cephfspath "github.com/palisade-csi/palisade/internal/datapath/cephfs"
	"github.com/palisade-csi/palisade/internal/datapath/fuse"
)

// childCommands are those that this program starts itself.
func childCommands() []*cobra.Command {
	return []*cobra.Command{{
		Use:    fuse.Command + " DIR",
		Short:  "Serve one volume of the fuse data path; the node plugin starts this",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE:   func(_ *cobra.Command, args []string) error { return fuse.Serve(args[0], os.Stdin, os.Stdout) },
	}, {
		Use:    cephfspath.Command + " DIR",
		Short:  "Run ceph-fuse for one volume; the node plugin starts this",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			return cephfspath.Supervise(args[0], os.Stdin, os.Stdout)
		},
	}, {
		Use:    cephfs.InquiryCommand,
		Short:  "Ask a filesystem's metadata servers for their sessions; the controller starts this",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE:   func(*cobra.Command, []string) error { return cephfs.Inquire(os.Stdin, os.Stdout) },
	}}
}
