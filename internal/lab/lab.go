// Package lab runs a real Ceph, controllers and node plugins on one machine, each in a network namespace with no route
// out, and breaks them on request. All of its state is in one folder, so any process can Open a lab that another started.
package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/palisade-csi/palisade/internal/lab/guest"
)

// ClusterID is the lab's cluster in the cluster file.
const ClusterID = "lab"

// Names of hosts and fault targets. See also NodeName, ControllerName, MonitorName and OSDName.
const (
	Controller = "controller"
	Mon        = "mon"
	Manager    = "mgr"
	// CephHost runs the manager, the OSDs, the metadata servers and a lone monitor.
	CephHost = "ceph"
	// ClientHost runs Command, Do and, by default, StartDriver.
	ClientHost = "client"
)

// ErrNotUp means that a folder holds no lab.
var ErrNotUp = errors.New("no lab is up")

// Pools lists the pools that a lab starts with.
func Pools() []string { return []string{"rbd", "rbd-a", "rbd-b"} }

// NodeName names a node, counting from 1.
func NodeName(n int) string { return fmt.Sprintf("node-%d", n) }

// OSDName names an OSD, counting from 0 as Ceph does.
func OSDName(id int) string { return fmt.Sprintf("osd-%d", id) }

// ControllerName names a controller, counting from 1: controller, controller-2…
func ControllerName(n int) string {
	if n == 1 {
		return Controller
	}
	return fmt.Sprintf("%s-%d", Controller, n)
}

// Lab is a handle on a running lab. It is safe for concurrent use.
type Lab struct {
	manifest

	dir    string
	folder *os.File // dir, held open to give it a short name
	leash  *os.File // with DownOnExit, closing it has the watchdog take the lab down

	mu    sync.Mutex
	nodes map[string]*Node
}

// manifest is what Up leaves for Open.
type manifest struct {
	Options Options
	FSID    string
	// Images has one for each of Options.Kernels.
	Images []guest.Image
	// Image is what an earlier release wrote in place of Images.
	Image guest.Image `json:",omitzero"`
}

// Open returns the lab that is up in dir.
func Open(dir string) (*Lab, error) {
	l, err := locate(dir)
	if err != nil {
		return nil, err
	}
	if err := l.load(); err != nil {
		return nil, errors.Join(err, l.folder.Close())
	}
	return l, nil
}

func locate(dir string) (*Lab, error) {
	if dir == "" {
		return nil, errors.New("the lab needs a folder: give --dir")
	}
	path, err := filepath.Abs(dir)
	if err == nil {
		path, err = filepath.EvalSymlinks(path) // the kernel's tables show real paths
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w in %s: there is no such folder", ErrNotUp, dir)
	} else if err != nil {
		return nil, err
	}
	folder, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	return &Lab{dir: path, folder: folder, nodes: map[string]*Node{}}, nil
}

func (l *Lab) load() error {
	text, err := os.ReadFile(l.path("lab.json"))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w in %s", ErrNotUp, l.dir)
	} else if err != nil {
		return err
	}
	if err := json.Unmarshal(text, &l.manifest); err != nil {
		return fmt.Errorf("read %s: %w", l.path("lab.json"), err)
	}
	l.Options.setDefaults() // an earlier release wrote fewer options
	return nil
}

// Dir returns the lab's folder as an absolute path.
func (l *Lab) Dir() string { return l.dir }

// NodeNames lists the nodes.
func (l *Lab) NodeNames() []string { return names(1, l.Options.Nodes, NodeName) }

// ControllerNames lists the controllers.
func (l *Lab) ControllerNames() []string { return names(1, l.Options.Controllers, ControllerName) }

// OSDNames lists the OSDs.
func (l *Lab) OSDNames() []string { return names(0, l.Options.OSDs, OSDName) }

func names(first, count int, name func(int) string) []string {
	all := make([]string, count)
	for i := range all {
		all[i] = name(first + i)
	}
	return all
}

// Socket returns the path of a driver's CSI socket: DIR/NAME.sock, or another name for it where that is too long to dial.
func (l *Lab) Socket(name string) string { return l.plain(filepath.Join(l.dir, name+".sock")) }

// LogPath returns the log of a driver or Ceph daemon. Logs outlast restarts, and Down.
func (l *Lab) LogPath(name string) string { return filepath.Join(l.dir, "logs", name+".log") }

// FailpointDir returns a driver's $PALISADE_FAILPOINT_DIR. The caller can use it directly, also for a guest.
func (l *Lab) FailpointDir(name string) string { return l.path(name, "failpoints") }

// CredentialsDir returns a driver's --credentials-dir, or with ClientHost that of the admin key.
func (l *Lab) CredentialsDir(name string) string { return l.path(name, "credentials") }

// ClusterFile returns the cluster file that the drivers share.
func (l *Lab) ClusterFile() string { return l.path("config.json") }

// CephConf returns a ceph.conf that holds the admin key.
func (l *Lab) CephConf() string { return l.plain(l.path("ceph.conf")) }

// path names something in the part of the folder that Down removes.
func (l *Lab) path(parts ...string) string {
	return filepath.Join(append([]string{l.dir, "run"}, parts...)...)
}

// plain returns a name for a path in the lab that fits a socket address, and that neither Ceph nor a URL parser would
// split. It is good while this process lives.
func (l *Lab) plain(path string) string {
	const longestSocketPath = 107
	if len(path) <= longestSocketPath && !strings.ContainsAny(path, " \t\n,;=$#%?") {
		return path
	}
	return fmt.Sprintf("/proc/%d/fd/%d%s", os.Getpid(), l.folder.Fd(), strings.TrimPrefix(path, l.dir))
}

// inside names a path as the lab's daemons do, which all start in DIR/run. Such a name is short, and works for an
// unprivileged user even where a folder above is closed to it.
func inside(parts ...string) string {
	return filepath.Join(append([]string{"/proc/self/cwd"}, parts...)...)
}
