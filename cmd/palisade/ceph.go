package main

import (
	"context"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/volume"
)

const cephHealthInterval = 15 * time.Second

// bundledCeph returns the name of the bundled Ceph's state ConfigMap, which is empty with any other Ceph.
// It is no flag, as the chart must go on working with an image that would not know one.
func bundledCeph() types.NamespacedName {
	namespace, name, _ := strings.Cut(os.Getenv("PALISADE_BUNDLED_CEPH"), "/")
	return types.NamespacedName{Namespace: namespace, Name: name}
}

func cephCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "ceph", Short: "Look at the Ceph itself", GroupID: operatorGroup, Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return volume.ErrInvalid.Errorf(`say "palisade ceph status"`) },
	}
	var f operatorFlags
	status := &cobra.Command{
		Use:   "status",
		Short: "Show Ceph's health, copies, room and recovery",
		Long: `Show Ceph's health, the copies and room of its pools, its nodes, and the progress of recovery.
With the chart's own Ceph, it also says what keeps a change of the values from being finished.
It needs only the monitors.`,
		Example: "  kubectl palisade ceph status",
		Args:    cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			a, err := f.admin(cmd)
			if err != nil {
				return err
			}
			report, err := a.CephStatus(cmd.Context())
			if err != nil {
				return err
			}
			return f.print(cmd, a, report)
		},
	}
	f.register(status)
	cmd.AddGroup(&cobra.Group{ID: operatorGroup, Title: "Commands:"})
	cmd.AddCommand(status)
	return cmd
}

// reportCephHealth writes Events about the bundled Ceph, which has nobody else to watch it.
// A state counts once two looks in a row have seen it, so that the restart of a daemon is no news.
func reportCephHealth(ctx context.Context, read func(context.Context) (ceph.Health, error), record func(kube.Event)) {
	name := bundledCeph()
	about := []corev1.ObjectReference{{APIVersion: "v1", Kind: "ConfigMap", Namespace: name.Namespace, Name: name.Name}}
	states := []struct {
		reason, over, well string
		why                func(ceph.Health) []string
		seen               int
	}{
		{reason: "CephDegraded", over: "CephRecovered", why: ceph.Health.Degraded, well: "has all its daemons and copies"},
		{reason: "CephNearlyFull", over: "CephHasRoom", why: ceph.Health.NearlyFull, well: "has room"},
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		health, err := read(ctx)
		if err != nil {
			return // The controller's readiness tells of that.
		}
		for i := range states {
			state := &states[i]
			why := state.why(health)
			if len(why) == 0 && state.seen > 1 {
				record(kube.Event{About: about, Reason: state.over, Message: "the lab Ceph " + state.well + " again"})
			}
			if state.seen++; len(why) == 0 {
				state.seen = 0
			}
			if state.seen > 1 {
				record(kube.Event{
					About: about, Warning: true, Reason: state.reason, Subject: state.reason,
					Message: "the lab Ceph says: " + strings.Join(why, "; ") + `. See "palisade ceph status"`,
				})
			}
		}
	}, cephHealthInterval)
}
