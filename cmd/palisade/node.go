package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/palisade-csi/palisade/driver"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/kube/kubelet"
	"github.com/palisade-csi/palisade/internal/metrics"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/node"
)

type nodeFlags struct {
	serverFlags
	name, mounter, stateDir, bootIDFile     string
	registrationDir, hostCgroups, trimEvery string
	topology, domainLabels                  []string
	maxVolumes                              int
}

func nodeCommand() *cobra.Command {
	var f nodeFlags
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Run the CSI node service",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	f.register(flags)
	flags.StringVar(&f.name, "node-id", "",
		"name of this node, the same after a reboot; with --instance its id is NAME@INSTANCE")
	flags.StringSliceVar(&f.topology, "topology", nil, "where this node is, as in zone=a,hostname=node-1")
	flags.StringSliceVar(&f.domainLabels, "domain-labels", nil,
		"with --kubernetes, labels of the Node to add to the topology")
	flags.StringVar(&f.registrationDir, "registration-dir", "",
		"the kubelet's plugins_registry folder, to register in; --endpoint must be the kubelet's path too")
	flags.StringVar(&f.hostCgroups, "host-cgroups", "",
		"where the host's /sys/fs/cgroup is mounted, so that fuse mappers can leave the pod's cgroup and outlive it")
	flags.StringVar(&f.mounter, "mounter", string(volume.AutoMounter),
		"data path of classes that leave it open: auto, krbd or fuse")
	flags.StringVar(&f.trimEvery, "trim-every", "7d",
		"how often a filesystem is trimmed, unless its class has trimEvery; never for not at all")
	flags.StringVar(&f.stateDir, "state-dir", "/var/lib/palisade", "folder for what must outlive the plugin")
	flags.StringVar(&f.bootIDFile, "boot-id-file", "/proc/sys/kernel/random/boot_id",
		"file whose content changes with each boot")
	flags.IntVar(&f.maxVolumes, "max-volumes", 128, "most volumes on this node; 0 for no limit")
	return cmd
}

func (f *nodeFlags) config() (node.Config, error) {
	config := node.Config{
		DriverName: f.driverName, NodeID: volume.NodeID(f.name, f.instance), Topology: volume.Segment{},
		MaxVolumes: f.maxVolumes, StateDir: f.stateDir, BootIDFile: f.bootIDFile, HostCgroups: f.hostCgroups,
		KMSFile: f.kmsFile,
	}
	switch {
	case f.name == "":
		return config, errors.New("--node-id is required")
	case len(config.NodeID) > volume.MaxNodeIDLength:
		return config, fmt.Errorf("--node-id and --instance together may have %d bytes", volume.MaxNodeIDLength-1)
	case f.maxVolumes < 0:
		return config, fmt.Errorf("--max-volumes is %d: allowed are 0, for no limit, and above", f.maxVolumes)
	}
	for _, pair := range f.topology {
		label, value, _ := strings.Cut(pair, "=")
		domain, value := volume.Domain(volume.Clean(label)), volume.Clean(value)
		if !volume.IsWord(domain) || !volume.IsWord(value) || domain == volume.CephDomain {
			return config, fmt.Errorf(
				"--topology has %q: allowed is DOMAIN=VALUE, as in zone=a, for any domain but %s",
				pair, volume.CephDomain)
		}
		config.Topology[domain] = value
	}
	var mounterErr, trimErr error
	config.Mounter, mounterErr = volume.ParseMounter("--mounter", f.mounter)
	config.TrimEvery, trimErr = volume.ParseTrimPeriod("--trim-every", f.trimEvery)
	return config, cmp.Or(volume.CheckWord("--node-id", f.name), mounterErr, trimErr)
}

func (f *nodeFlags) run(ctx context.Context) error {
	if _, err := f.config(); err != nil {
		return err
	}
	// A core dump goes to the node's disk, so it must have no memory, where keys are. Children inherit this.
	_ = os.WriteFile("/proc/self/coredump_filter", []byte("0"), 0) // a kernel without core dumps lacks the file
	client, err := f.start()
	if err != nil {
		return err
	}
	defer client.Close()
	observers, err := f.joinAsNode(ctx)
	if err != nil {
		return err
	}
	config, err := f.config() // Kubernetes may have added to the flags.
	if err != nil {
		return err
	}
	counts := metrics.New(version)
	config.Ceph = client
	observers = append(observers, counts.Observe)
	config.Observers = observers
	config.KubeletMounts = &kubelet.Mounts{}
	service, err := node.New(config)
	if err != nil {
		return err
	}
	counts.WatchReady("node", service.Ready)
	counts.WatchVolumeIO(service.EachVolumeIO)
	go service.Run(ctx)
	return driver.Server{
		Name: f.driverName, Version: version, Ready: service.Ready, Node: service, HTTPAddress: f.httpAddress,
		RegistrationDir: f.registrationDir, KubeletMounts: config.KubeletMounts,
		Interceptors: []grpc.UnaryServerInterceptor{counts.Intercept, f.namePlainly},
		Metrics:      counts.Handler(), Idle: ceph.ReturnMemory,
	}.Serve(ctx, f.endpoint)
}
