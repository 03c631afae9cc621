package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"

	"github.com/palisade-csi/palisade/driver"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// cephFlags say how to reach Ceph. Their defaults come from the environment, so that commands need no flags in a
// pod or in the lab.
type cephFlags struct {
	config  ceph.Config
	kmsFile string
}

func (f *cephFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.config.ClusterFile, "cluster-file", os.Getenv("PALISADE_CLUSTER_FILE"),
		"ceph-csi's config.json, which lists the clusters and their monitors, "+
			"or a folder of such files ($PALISADE_CLUSTER_FILE)")
	flags.StringVar(&f.config.CredentialsDir, "credentials-dir", os.Getenv("PALISADE_CREDENTIALS_DIR"),
		"folder with the files userID and userKey; "+
			"a subfolder named after a clusterID overrides them ($PALISADE_CREDENTIALS_DIR)")
	flags.StringVar(&f.config.CephFSCredentialsDir, "cephfs-credentials-dir",
		os.Getenv("PALISADE_CEPHFS_CREDENTIALS_DIR"),
		"such a folder with another key for CephFS volumes ($PALISADE_CEPHFS_CREDENTIALS_DIR)")
	flags.StringVar(&f.config.HomeCluster, "cluster-id", os.Getenv("PALISADE_CLUSTER_ID"),
		"cluster of the state pool, and of classes that name none; "+
			"by default the first in the file ($PALISADE_CLUSTER_ID)")
	flags.StringVar(&f.config.StatePool, "state-pool", cmp.Or(os.Getenv("PALISADE_STATE_POOL"), "rbd"),
		"pool for heartbeats, the fence ledger and listings ($PALISADE_STATE_POOL)")
	flags.StringVar(&f.kmsFile, "kms-file", os.Getenv("PALISADE_KMS_FILE"),
		"file with the settings of each encryptionKMSID ($PALISADE_KMS_FILE)")
}

// client does not read the files: they may be mounted or mended later.
func (f *cephFlags) client() (*ceph.Client, error) {
	switch {
	case f.config.ClusterFile == "":
		return nil, errors.New("--cluster-file is required")
	case f.config.CredentialsDir == "":
		return nil, errors.New("--credentials-dir is required")
	}
	return ceph.NewClient(f.config), volume.CheckWord("--state-pool", f.config.StatePool)
}

// serverFlags are those of both the controller and the node plugin.
type serverFlags struct {
	cephFlags
	endpoint, driverName, instance string
	logLevel, logFormat            string
	httpAddress                    string
	kubernetes                     bool
}

var driverNamePattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?$`)

func checkDriverName(name string) error {
	if !driverNamePattern.MatchString(name) {
		return fmt.Errorf("--driver-name is %q: allowed is a lower-case domain name of at most 63 characters", name)
	}
	return nil
}

func (f *serverFlags) register(flags *pflag.FlagSet) {
	f.cephFlags.register(flags)
	flags.StringVar(&f.endpoint, "endpoint", "unix:///csi/csi.sock", "Unix socket to serve CSI on")
	flags.StringVar(&f.driverName, "driver-name", driver.DefaultName, "name of the driver, as StorageClasses give it")
	flags.StringVar(&f.instance, "instance", "",
		"part of each node id, to tell apart Kubernetes clusters that share a Ceph")
	flags.BoolVar(&f.kubernetes, "kubernetes", false, "use the Kubernetes API with the pod's service account: "+
		"for Events, failover, snapshot schedules, --domain-labels and the default --instance")
	flags.StringVar(&f.httpAddress, "http-address", "",
		"address to serve /healthz, /readyz and /metrics on, as in :9818")
	flags.StringVar(&f.logLevel, "log-level", "info", "debug, info, warn or error")
	flags.StringVar(&f.logFormat, "log-format", "text", "text or json")
}

// start checks the flags, sets up logging, and returns the Ceph client.
func (f *serverFlags) start() (*ceph.Client, error) {
	if err := checkDriverName(f.driverName); err != nil {
		return nil, err
	}
	if err := volume.CheckWord("--instance", f.instance); f.instance != "" && err != nil {
		return nil, err
	}
	var level slog.Level
	if err := level.UnmarshalText([]byte(f.logLevel)); err != nil {
		return nil, fmt.Errorf("--log-level is %q: allowed are debug, info, warn and error", f.logLevel)
	}
	options := &slog.HandlerOptions{Level: level}
	switch f.logFormat {
	case "text":
		slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, options)))
	case "json":
		slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, options)))
	default:
		return nil, fmt.Errorf("--log-format is %q: allowed are text and json", f.logFormat)
	}
	klog.SetSlogLogger(slog.Default())
	return f.client()
}
