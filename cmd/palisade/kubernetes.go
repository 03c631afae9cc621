package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/controller"
	"github.com/palisade-csi/palisade/driver"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/kube/failover"
	"github.com/palisade-csi/palisade/internal/kube/schedule"
	"github.com/palisade-csi/palisade/internal/metrics"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	apiTimeout = 10 * time.Second
	// instanceLength keeps node ids readable in messages. The digits of a UID are random.
	instanceLength = 8
)

// joinKubernetes returns the API client, or nil without --kubernetes, and gives --instance its default.
func (f *serverFlags) joinKubernetes(ctx context.Context) (*kube.Client, error) {
	if !f.kubernetes {
		return nil, nil
	}
	client, err := kube.InCluster()
	if err != nil {
		return nil, fmt.Errorf("--kubernetes: %w", err)
	}
	if f.instance == "" {
		var id string
		id, err = retryAPI(ctx, client.ClusterID)
		f.instance = id[:min(len(id), instanceLength)]
	}
	return client, err
}

// retryAPI waits for an API server that is down, as after a power cut. To exit would mean a CrashLoopBackOff.
func retryAPI[T any](ctx context.Context, ask func(context.Context) (T, error)) (T, error) {
	for {
		attempt, cancel := context.WithTimeout(ctx, apiTimeout)
		answer, err := ask(attempt)
		cancel()
		if err == nil || ctx.Err() != nil {
			return answer, err
		}
		slog.Warn("waiting for the Kubernetes API", "error", err)
		time.Sleep(time.Second)
	}
}

// newController returns the controller service, with failover, schedules and Events around it where there is a client.
func (f *controllerFlags) newController(
	ctx context.Context, config controller.Config, client *kube.Client,
	counts *metrics.Metrics, stepDown func(),
) *controller.Service {
	count := counts.FailoverObserver()
	if client == nil {
		counts.WatchSchedules(func() (working, failing int) { return 0, 0 })
		return controller.New(config)
	}
	cluster := failover.Watch(ctx, client, f.driverName, slog.Default())
	schedules := &schedule.Controller{
		Driver: f.driverName, Snapshots: client, Record: cluster.Record, Log: slog.Default(),
		Objects: func() (schedule.Objects, bool) {
			all := cluster.Objects()
			return schedule.Objects{Namespaces: all.Namespaces, Claims: all.PVCs, Volumes: all.Volumes}, all.APIWorks
		},
	}
	counts.WatchSchedules(schedules.Count)
	go schedules.Run(ctx)

	watcher := failover.New(failover.Config{
		Driver: f.driverName, PluginLabels: volume.Everywhere().Labels(f.driverName),
		Enabled: f.failover, After: f.failoverAfter,
		Cluster: cluster, Log: slog.Default(), Count: count,
		Pod: f.pod, StepDown: stepDown,
	})
	config.Observers = append(config.Observers, func(event fencing.Event) {
		holder, asker := f.nodeName(event.Node), f.nodeName(event.Asker)
		go watcher.RecordOnImage(event.Volume.Pool, event.Volume.Image, f.eventOf(event), holder, asker)
	})
	config.OnWarning = func(warning controller.Warning) {
		go watcher.RecordOnPVC(warning.Handle, kube.Event{
			About:   kube.Requester(warning.Name, warning.Parameters),
			Warning: true, Reason: warning.Reason, Message: warning.Message,
		})
	}
	service := controller.New(config)
	storage := controller.FailoverStorage{Service: service, Instance: f.instance}
	if bundledCeph().Name != "" {
		watcher.MarkDown = storage.MarkDown
		counts.WatchCephHealth(func() (ceph.Health, error) { return service.CephHealth(ctx) })
		go reportCephHealth(ctx, service.CephHealth, cluster.Record)
	}
	watcher.Start(ctx, storage)
	return service
}

func (f *serverFlags) nodeName(id string) string {
	return strings.TrimSuffix(id, volume.NodeID("", f.instance))
}

// namePlainly has a failed call name nodes as Kubernetes does, because its message becomes an Event.
func (f *serverFlags) namePlainly(
	ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler,
) (any, error) {
	response, err := next(ctx, req)
	if err != nil && f.kubernetes {
		failure := status.Convert(err)
		err = status.Error(failure.Code(), volume.PlainNodeNames(failure.Message(), f.instance))
	}
	return response, err
}

// eventOf returns the Event for a refusal or a fence. The caller fills in About.
func (f *serverFlags) eventOf(event fencing.Event) kube.Event {
	event.Message = volume.PlainNodeNames(event.Message, f.instance)
	if event.Kind == fencing.Refused {
		subject := event.Volume.String() + " " + event.Node
		return kube.Event{Warning: true, Reason: "Refused", Message: event.Message, Subject: subject}
	}
	client := "client " + string(event.Client)
	if event.Node != "" {
		client += fmt.Sprintf(" of node %q", f.nodeName(event.Node))
	}
	return kube.Event{
		Warning: true, Reason: "Fenced", Subject: string(event.Client),
		Message: fmt.Sprintf("%s can no longer write to volume %s: %s", client, event.Volume, event.Message),
	}
}

// joinAsNode adds the --domain-labels of the Node to the topology, and returns the observers that write Events.
func (f *nodeFlags) joinAsNode(ctx context.Context) ([]func(fencing.Event), error) {
	if !f.kubernetes && len(f.domainLabels) > 0 {
		return nil, errors.New("--domain-labels needs --kubernetes: elsewhere, use --topology")
	}
	client, err := f.joinKubernetes(ctx)
	if client == nil || err != nil {
		return nil, err
	}
	node, err := retryAPI(ctx, func(ctx context.Context) (*corev1.Node, error) {
		return client.Nodes.Get(ctx, f.name)
	})
	if err != nil {
		return nil, err
	}
	for _, label := range f.domainLabels {
		if node.Labels[label] == "" {
			return nil, fmt.Errorf(`node %s lacks the label %s of --domain-labels: `+
				`add it with "kubectl label node %[1]s %[2]s=VALUE"`, f.name, label)
		}
		f.topology = append(f.topology, label+"="+node.Labels[label])
	}

	// These Events are not put on the pod, because the kubelet writes one there with the same message.
	recorder := kube.NewRecorder(ctx, client, f.driverName, slog.Default())
	record := func(happened fencing.Event) {
		ctx, cancel := context.WithTimeout(ctx, apiTimeout)
		defer cancel()
		event := f.eventOf(happened)
		event.About = kube.Refer(node)
		pv, err := client.Volumes.Get(ctx, cmp.Or(happened.Volume.Claim.PV, happened.Volume.Name))
		if err == nil && pv.Spec.ClaimRef != nil {
			event.About = append(event.About, *pv.Spec.ClaimRef)
		}
		recorder.Record(event)
	}
	return []func(fencing.Event){func(event fencing.Event) { go record(event) }}, nil
}

func preUninstallCommand() *cobra.Command {
	var driverName string
	cmd := &cobra.Command{
		Use:    "pre-uninstall",
		Short:  "Fail if volumes are attached, and otherwise remove the driver's taints; the chart runs this",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, err := kube.InCluster()
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), time.Minute)
			defer cancel()
			return failover.PrepareUninstall(ctx, client, driverName)
		},
	}
	cmd.Flags().StringVar(&driverName, "driver-name", driver.DefaultName, "name of the driver")
	return cmd
}
