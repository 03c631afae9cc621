// Command palisade-ceph runs the chart's Ceph on one storage node. The chart starts it, and sets its environment.
package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/bundled"
	"github.com/palisade-csi/palisade/internal/kube"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// Ceph's programs make files with keys in them.
	syscall.Umask(0o077)
	root := &cobra.Command{
		Use: "palisade-ceph", Short: "Run the chart's Ceph on this node", SilenceUsage: true, SilenceErrors: true,
		Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return run(cmd.Context()) },
	}
	root.AddCommand(&cobra.Command{
		Use: "admit-nodes KEY_FILE POOL...", Short: "Give the nodes' key to the Ceph of release 0.1.0's pod",
		Args: cobra.MinimumNArgs(2), RunE: admitNodes,
	})
	err := root.ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "palisade-ceph:", err)
		os.Exit(1)
	}
}

func baseConfig() bundled.Config {
	return bundled.Config{Data: "/data", Scratch: "/run/ceph", Conf: "/etc/ceph/ceph.conf"}
}

func run(ctx context.Context) (err error) {
	config := baseConfig()
	config.Node, config.Release = os.Getenv("NODE_NAME"), os.Getenv("RELEASE")
	config.Namespace, config.Directory = os.Getenv("POD_NAMESPACE"), os.Getenv("DIRECTORY")
	config.Pod = corev1.ObjectReference{
		APIVersion: "v1", Kind: "Pod",
		Namespace: config.Namespace, Name: os.Getenv("POD_NAME"), UID: types.UID(os.Getenv("POD_UID")),
	}
	if config.Address, err = netip.ParseAddr(os.Getenv("NODE_ADDRESS")); err != nil {
		return fmt.Errorf("$NODE_ADDRESS: %w", err)
	}
	if config.Kube, err = kube.InClusterWithin(bundled.APITimeout); err != nil {
		return err
	}
	return bundled.Run(ctx, config)
}

// admitNodes lets the upgrade go on while Ceph is down, as the upgrade may be what mends it.
func admitNodes(cmd *cobra.Command, args []string) error {
	err := bundled.AdmitNodes(cmd.Context(), baseConfig(), args[0], args[1:])
	if errors.Is(err, bundled.ErrNotRunning) {
		cmd.Println(err)
		cmd.Println("It takes the nodes' key once you have deleted its pod.")
		return nil
	}
	return err
}
