package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/palisade-csi/palisade/driver"
	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	operatorGroup   = "operator"
	defaultCephConf = "/etc/ceph/ceph.conf"
)

// operatorFlags are those of every operator's command.
type operatorFlags struct {
	cephFlags
	files                           ceph.ConfFiles
	radosNamespace, namespace       string
	kubeconfig, context, driverName string
	output                          string
	timeout                         time.Duration
}

func (f *operatorFlags) register(cmd *cobra.Command) {
	cmd.GroupID = operatorGroup
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.output, "output", "o", "table", "table or json")
	flags.StringVarP(&f.namespace, "namespace", "n", "",
		"namespace of a claim or pod; by default $PALISADE_NAMESPACE, or that of the kubeconfig's context")
	flags.StringVarP(&f.files.Conf, "conf", "c", "",
		"ceph.conf to take the monitors from where there is no --cluster-file ($CEPH_CONF, or "+defaultCephConf+")")
	flags.StringVarP(&f.files.Keyring, "keyring", "k", "", "with a ceph.conf: keyring, if it is not where Ceph looks")
	flags.StringVar(&f.files.User, "id", "admin", "with a ceph.conf: Ceph user")
	flags.StringVar(&f.radosNamespace, "rados-namespace", "", "with a ceph.conf: the driver's RADOS namespace")
	f.cephFlags.register(flags)
	flags.StringVar(&f.kubeconfig, "kubeconfig", "",
		"kubeconfig, for pods and claims; by default kubectl's, or the pod's own account")
	flags.StringVar(&f.context, "context", "", "context in the kubeconfig")
	flags.StringVar(&f.driverName, "driver-name", cmp.Or(os.Getenv("PALISADE_DRIVER_NAME"), driver.DefaultName),
		"name of the driver ($PALISADE_DRIVER_NAME)")
	flags.DurationVar(&f.timeout, "timeout", time.Minute, "how long each step may take, once Ceph has answered")
	_ = cmd.RegisterFlagCompletionFunc("output",
		cobra.FixedCompletions([]string{"table", "json"}, cobra.ShellCompDirectiveNoFileComp))
}

// admin checks the flags. It does not connect yet.
func (f *operatorFlags) admin(cmd *cobra.Command) (*admin.Admin, error) {
	switch {
	case f.output != "table" && f.output != "json":
		return nil, volume.ErrInvalid.Errorf("--output is %q: allowed are table and json", f.output)
	case cmd.Flags().Changed("namespace") && len(validation.IsDNS1123Label(f.namespace)) > 0:
		return nil, volume.ErrInvalid.Errorf("--namespace is %q, which no namespace can be called", f.namespace)
	case f.timeout <= 0:
		return nil, volume.ErrInvalid.Errorf("--timeout is %s: it must be positive", f.timeout)
	}
	if err := checkDriverName(f.driverName); err != nil {
		return nil, volume.ErrInvalid.Errorf("%w", err)
	}
	a := &admin.Admin{
		DriverName: f.driverName, Operator: cmp.Or(os.Getenv("PALISADE_OPERATOR"), operator()), Timeout: f.timeout,
		Namespace: cmp.Or(f.namespace, f.currentNamespace()), BundledCeph: bundledCeph(),
		Warn: func(message string) { cmd.PrintErrln("palisade: warning:", message) },
	}
	if err := f.logIn(cmd, a); err != nil {
		return nil, err
	}
	client, err := kube.Connect(f.kubeconfig, f.context)
	switch {
	case err == nil:
		a.Kube = client
	case f.kubeconfig != "" || f.context != "":
		return nil, volume.ErrInvalid.Errorf("%w", err)
	case !errors.Is(err, kube.ErrNotConfigured):
		a.Warn("going on without Kubernetes: " + err.Error())
	}
	return a, nil
}

// currentNamespace heeds an empty variable too: the plugin's user has no namespace then, and the pod's is not theirs.
func (f *operatorFlags) currentNamespace() string {
	if namespace, isSet := os.LookupEnv("PALISADE_NAMESPACE"); isSet {
		return namespace
	}
	return kube.CurrentNamespace(f.kubeconfig, f.context)
}

// logIn sets up the Ceph client: from the driver's own files where there are any, unless a flag asks for a ceph.conf.
func (f *operatorFlags) logIn(cmd *cobra.Command, a *admin.Admin) (err error) {
	given := cmd.Flags().Changed
	wantsConf := given("conf") || given("keyring") || given("id") || given("rados-namespace")
	if wantsConf && (given("cluster-file") || given("credentials-dir")) {
		return volume.ErrInvalid.Errorf("give either --cluster-file and --credentials-dir, " +
			"or a ceph.conf with --conf, --keyring, --id and --rados-namespace")
	}
	hasDriverFiles := f.config.ClusterFile != "" || given("credentials-dir")
	if wantsConf || !hasDriverFiles {
		a.FindClusterID = f.config.HomeCluster == ""
		a.FindStatePool = !given("state-pool") && os.Getenv("PALISADE_STATE_POOL") == ""
		a.Ceph, err = f.clientFromConf()
		return err
	}
	a.Ceph, err = f.client()
	if err == nil {
		_, err = a.Ceph.Login("", nil)
	}
	if err != nil {
		return volume.ErrInvalid.Errorf("%w", err)
	}
	return nil
}

func (f *operatorFlags) clientFromConf() (*ceph.Client, error) {
	files, config := f.files, f.config
	files.Conf = cmp.Or(files.Conf, os.Getenv("CEPH_CONF"))
	if files.Conf == "" {
		if _, err := os.Stat(defaultCephConf); err != nil {
			return nil, volume.ErrInvalid.Errorf("there is no %s: say how to reach Ceph with --conf, "+
				"or with --cluster-file and --credentials-dir", defaultCephConf)
		}
		files.Conf = defaultCephConf
	}
	const chartClusterID = "ceph"
	login, err := files.Login(ceph.Cluster{ID: cmp.Or(config.HomeCluster, chartClusterID), Namespace: f.radosNamespace})
	if err != nil {
		return nil, err
	}
	config.Fixed = &login
	return ceph.NewClient(config), volume.CheckWord("--state-pool", config.StatePool)
}

func operator() string {
	host, _ := os.Hostname()
	if account, err := user.Current(); err == nil {
		return cmp.Or(os.Getenv("SUDO_USER"), account.Username) + "@" + host
	}
	return "an operator on " + host
}

// connect returns once Ceph has answered.
func (f *operatorFlags) connect(cmd *cobra.Command) (*admin.Admin, error) {
	a, err := f.admin(cmd)
	if err != nil {
		return nil, err
	}
	return a, a.Reach(cmd.Context())
}

// show runs a command that changes nothing.
func (f *operatorFlags) show(cmd *cobra.Command, look func(*admin.Admin) (fmt.Stringer, error)) error {
	a, err := f.connect(cmd)
	if err != nil {
		return err
	}
	report, err := look(a)
	if err != nil {
		return volume.WithPlainNodeNames(err, a.Instance)
	}
	return f.print(cmd, a, report)
}

func (f *operatorFlags) print(cmd *cobra.Command, a *admin.Admin, report fmt.Stringer) error {
	if f.output == "json" {
		return printJSON(cmd, report)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), volume.PlainNodeNames(report.String(), a.Instance))
	return err
}

func printJSON(cmd *cobra.Command, value any) error {
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

type nameSource func(context.Context, *admin.Admin) ([]string, error)

func completeNodes(ctx context.Context, a *admin.Admin) ([]string, error) { return a.NodeNames(ctx) }

func completeVolumes(deleted bool) nameSource {
	return func(ctx context.Context, a *admin.Admin) ([]string, error) { return a.VolumeNames(ctx, deleted) }
}

// completion offers names from Ceph for a command's one argument.
func (f *operatorFlags) completion(names nameSource) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		const patience = 3 * time.Second
		ctx, cancel := context.WithTimeout(cmd.Context(), patience)
		defer cancel()
		var offered []string
		a, err := f.admin(cmd)
		if len(args) == 0 && err == nil && a.Reach(ctx) == nil {
			offered, _ = names(ctx, a) // a shell has nowhere to show an error
		}
		return offered, cobra.ShellCompDirectiveNoFileComp
	}
}
