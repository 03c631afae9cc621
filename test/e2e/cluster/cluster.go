// Package cluster runs a real Kubernetes on simulated machines, which tests can kill, cut off and reboot.
// The control plane, the kubelets and containerd are the released programs, with their default timers.
package cluster

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	bridge             = "br0"
	maxNodes           = 5
	controlPlaneNumber = 10
	serviceNetwork     = "10.96.0.0/24"
	patience           = 3 * time.Minute
)

// Registry is an address of the test's own, from which nodes pull images without TLS if a test serves any there.
const Registry = "10.77.0.254:5000"

func address(host int) string    { return fmt.Sprintf("10.77.0.%d", host) }
func podNetwork(node int) string { return fmt.Sprintf("10.78.%d.0/24", node) }
func apiServer() string          { return "https://" + address(controlPlaneNumber) + ":6443" }
func nodeName(node int) string   { return fmt.Sprintf("node-%d", node) }

//go:embed host.sh
var hostScript []byte

// Cluster is a control plane and its nodes.
type Cluster struct {
	// Dir holds every host's disk. It has the same path on all of them.
	Dir          string
	ControlPlane *Host

	cache string
	hosts []*Host
	disks []string
}

// Start boots a control plane, with the programs that prepare.sh put in cache. Call Isolate first.
// Call Close afterwards, even on an error.
func (c *Cluster) Start(cache string) error {
	c.cache = cache
	if _, err := os.Stat(c.program("kubelet")); err != nil {
		return fmt.Errorf("run test/e2e/prepare.sh first: %w", err)
	}
	var err error
	if c.Dir, err = os.MkdirTemp("/tmp", "palisade-e2e-"); err != nil {
		return err
	}
	err = errors.Join(
		os.WriteFile(c.path("host.sh"), hostScript, 0o700),
		os.Mkdir(c.path("fusectl"), 0o700),
		unix.Mount("fusectl", c.path("fusectl"), "fusectl", 0, ""),
		ip("link", "set", "lo", "up"),
		ip("link", "add", bridge, "up", "address", "02:00:00:00:00:fe", "type", "bridge"),
		ip("addr", "add", address(254)+"/24", "dev", bridge),
		c.writeCredentials(),
	)
	if err != nil {
		return err
	}
	c.ControlPlane = c.newHost("control-plane", controlPlaneNumber)
	c.ControlPlane.services = c.controlPlaneServices()
	if err := c.ControlPlane.Boot(); err != nil {
		return err
	}
	return retry(func() error {
		_, err := c.Kubectl("", "get", "serviceaccount", "default")
		return err
	})
}

// Close turns every host off and deletes its disk.
func (c *Cluster) Close() error {
	if c.Dir == "" {
		return nil
	}
	var errs []error
	for _, h := range c.hosts {
		errs = append(errs, h.Kill())
	}
	for _, disk := range c.disks {
		_, err := output(exec.Command("losetup", "--detach", disk))
		errs = append(errs, err)
	}
	return errors.Join(append(errs, unix.Unmount(c.path("fusectl"), unix.MNT_DETACH), os.RemoveAll(c.Dir))...)
}

// AttachDisk makes a file a loop device, until Close.
func (c *Cluster) AttachDisk(file string) (string, error) {
	device, err := output(exec.Command("losetup", "--find", "--show", file))
	if err == nil {
		c.disks = append(c.disks, device)
	}
	return device, err
}

// RouteToPods lets the test's own programs reach the pods.
func (c *Cluster) RouteToPods() (err error) {
	for number := 1; number <= maxNodes; number++ {
		err = errors.Join(err, ip("route", "add", podNetwork(number), "via", address(number)))
	}
	return err
}

// Hosts returns every host, the control plane first.
func (c *Cluster) Hosts() []*Host { return c.hosts }

// Kubeconfig returns the path of the administrator's kubeconfig.
func (c *Cluster) Kubeconfig() string { return c.path("admin.conf") }

// Kubectl runs kubectl as the administrator, with the given standard input.
func (c *Cluster) Kubectl(input string, arguments ...string) (string, error) {
	return c.client("kubectl", input, arguments)
}

// Helm runs helm as the administrator.
func (c *Cluster) Helm(arguments ...string) (string, error) { return c.client("helm", "", arguments) }

func (c *Cluster) client(program, input string, arguments []string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	command := c.Command(ctx, program, arguments...)
	command.Stdin = strings.NewReader(input)
	return output(command)
}

// Command prepares kubectl or helm, to run as the administrator.
func (c *Cluster) Command(ctx context.Context, program string, arguments ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, c.program(program), arguments...)
	command.Env = []string{"KUBECONFIG=" + c.Kubeconfig(), "HOME=" + c.Dir, "PATH=" + c.program("")}
	return command
}

func (c *Cluster) newHost(name string, number int) *Host {
	h := &Host{Name: name, Address: address(number), cluster: c, number: number}
	c.hosts = append(c.hosts, h)
	return h
}

func (c *Cluster) path(elements ...string) string {
	return filepath.Join(c.Dir, filepath.Join(elements...))
}

func (c *Cluster) program(name string) string {
	return filepath.Join(c.cache, "kubernetes", "bin", name)
}

func (c *Cluster) searchPath() string { return "/usr/sbin:/usr/bin:/sbin:/bin:" + c.program("") }

// writeCredentials makes one throwaway key pair, which is the authority, the server's key, the kubelets' client
// and the service accounts' signer, and a token and a kubeconfig for each user.
func (c *Cluster) writeCredentials() error {
	_, err := output(exec.Command("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=e2e",
		"-addext", "subjectAltName=IP:10.96.0.1,IP:"+address(controlPlaneNumber), "-keyout", c.path("key"), "-out", c.path("crt")))
	errs := []error{err}
	var tokens []byte
	addUser := func(file, user, group string) {
		token := rand.Text()
		tokens = fmt.Appendf(tokens, "%s,%s,%s,%s\n", token, user, file, group)
		errs = append(errs, os.WriteFile(c.path(file+".conf"), fmt.Appendf(nil, kubeconfig, apiServer(), c.path("crt"), token), 0o600))
	}
	addUser("admin", "admin", "system:masters")
	for number := 1; number <= maxNodes; number++ {
		addUser(nodeName(number), "system:node:"+nodeName(number), "system:nodes")
	}
	return errors.Join(append(errs, os.WriteFile(c.path("tokens"), tokens, 0o600))...)
}

const kubeconfig = `apiVersion: v1
kind: Config
current-context: e2e
contexts: [{name: e2e, context: {cluster: e2e, user: e2e}}]
clusters: [{name: e2e, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: e2e, user: {token: %q}}]
`

// AddAPIServer boots a second API server, on a host of its own. Call it after the last NewNode.
func (c *Cluster) AddAPIServer() (*Host, error) {
	h := c.newHost("api-server", controlPlaneNumber+1)
	h.services = []service{c.apiServerService(h.Address)}
	if err := h.Boot(); err != nil {
		return nil, err
	}
	return h, retry(func() error {
		_, err := c.Kubectl("", "--server=https://"+h.Address+":6443", "--tls-server-name="+c.ControlPlane.Address, "get", "--raw=/readyz")
		return err
	})
}

func etcdURL() string { return "http://" + address(controlPlaneNumber) + ":2379" }

func (c *Cluster) apiServerService(address string) service {
	certificate, key := c.path("crt"), c.path("key")
	return service{"kube-apiserver", []string{"kube-apiserver", "--etcd-servers=" + etcdURL(),
		"--advertise-address=" + address, "--service-cluster-ip-range=" + serviceNetwork,
		"--tls-cert-file=" + certificate, "--tls-private-key-file=" + key, "--token-auth-file=" + c.path("tokens"),
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction", "--allow-privileged",
		"--service-account-key-file=" + key, "--service-account-signing-key-file=" + key, "--service-account-issuer=" + apiServer(),
		"--kubelet-client-certificate=" + certificate, "--kubelet-client-key=" + key, "--kubelet-preferred-address-types=InternalIP"}}
}

func (c *Cluster) controlPlaneServices() []service {
	certificate, key, admin := c.path("crt"), c.path("key"), "--kubeconfig="+c.Kubeconfig()
	return []service{
		{"etcd", []string{"etcd", "--data-dir=/var/lib/etcd", "--listen-client-urls=" + etcdURL(), "--advertise-client-urls=" + etcdURL()}},
		c.apiServerService(address(controlPlaneNumber)),
		{"kube-controller-manager", []string{"kube-controller-manager", admin, "--leader-elect=false", "--secure-port=0",
			"--root-ca-file=" + certificate, "--service-account-private-key-file=" + key, "--flex-volume-plugin-dir=/run/flex"}},
		{"kube-scheduler", []string{"kube-scheduler", admin, "--leader-elect=false", "--secure-port=0"}},
	}
}

func retry(attempt func() error) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(500 * time.Millisecond) {
		if err := attempt(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}
