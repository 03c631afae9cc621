package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/lab/guest"
)

// The data paths.
const (
	Fuse = "fuse"
	KRBD = "krbd"
)

// Options describe a lab. Only Dir is required.
type Options struct {
	// Dir holds the lab's sockets, logs and data. It is made if it is missing.
	Dir string
	// BinDir holds palisade and palisade-lab. By default they are beside this program, or on PATH.
	BinDir string

	Nodes       int // default 3
	Controllers int // default 1
	Monitors    int // default 1
	Replicas    int // of every pool; default 1
	OSDs        int // default: one for each replica

	// CephFS adds the filesystem Filesystem, which serves the ReadWriteMany filesystem claims of every class.
	CephFS bool
	// MDS is the number of its metadata servers, by default 1. It implies CephFS.
	MDS int
	// Mounter is Fuse (the default) or KRBD.
	Mounter string
	// Guests makes each node a QEMU guest. KRBD implies it where the host has no rbd module.
	Guests bool
	// Kernels are the versions of Linux that the nodes run, in turn, such as 5.10 and 7. They imply Guests.
	// By default a guest runs the current kernel of this machine's distribution.
	Kernels []string
	// IPv6Only binds Ceph to IPv6 alone, and Msgr2Only to the msgr2 protocol alone.
	IPv6Only, Msgr2Only bool
	// AESKeys gives the drivers keys of the type aes, which Ceph then allows beside its default type.
	// Without it every key is of the default type, which on Ceph 20 is aes256k.
	AESKeys bool

	// TakeoverAfter is the controllers' --takeover-after; zero leaves their default.
	TakeoverAfter time.Duration
	// DriverArgs go to every driver process, ControllerArgs and NodeArgs to those of one kind.
	DriverArgs, ControllerArgs, NodeArgs []string
	// Without names the safeguards that every driver leaves out, if it is built with failpoints.
	Without []string

	// DownOnExit takes the lab down when the calling process ends, however it ends.
	DownOnExit bool
	// Progress is told of each step of Up.
	Progress func(step string) `json:"-"`
}

// TestOptions returns the options that make gives a suite: the programs in $PALISADE_TEST_BIN, the data path in
// $PALISADE_TEST_MOUNTER, guests if $PALISADE_TEST_GUESTS is set, their kernels in $PALISADE_TEST_KERNEL, and aes keys
// if $PALISADE_TEST_AES_KEYS is set. The lab goes down with the test process.
func TestOptions(dir string) (Options, error) {
	bin := os.Getenv("PALISADE_TEST_BIN")
	if bin == "" {
		return Options{}, errors.New(`PALISADE_TEST_BIN is not set: use "make test", or "make test-bin" and set it to the full path of bin/test`)
	}
	return Options{
		Dir:        dir,
		BinDir:     bin,
		Mounter:    os.Getenv("PALISADE_TEST_MOUNTER"),
		Guests:     os.Getenv("PALISADE_TEST_GUESTS") != "",
		Kernels:    strings.Fields(strings.ReplaceAll(os.Getenv("PALISADE_TEST_KERNEL"), ",", " ")),
		AESKeys:    os.Getenv("PALISADE_TEST_AES_KEYS") != "",
		DriverArgs: []string{"--log-level=debug"},
		DownOnExit: true,
	}, nil
}

func (o *Options) setDefaults() {
	o.Nodes, o.Controllers = cmp.Or(o.Nodes, 3), cmp.Or(o.Controllers, 1)
	o.Monitors, o.Replicas = cmp.Or(o.Monitors, 1), cmp.Or(o.Replicas, 1)
	o.OSDs = cmp.Or(o.OSDs, o.Replicas)
	if o.CephFS = o.CephFS || o.MDS != 0; o.CephFS {
		o.MDS = cmp.Or(o.MDS, 1)
	}
	o.Guests = o.Guests || len(o.Kernels) > 0
	o.Mounter = cmp.Or(o.Mounter, Fuse)
	if o.Progress == nil {
		o.Progress = func(string) {}
	}
}

func (o *Options) complete() error {
	o.setDefaults()
	if err := checkCount("replicas", o.Replicas, 8); err != nil {
		return err
	}
	if err := checkCount("mds", o.MDS, 4); o.CephFS && err != nil {
		return err
	}
	for _, kernel := range o.Kernels {
		if err := guest.Kernel(kernel).Check(); err != nil {
			return err
		}
	}
	switch {
	case o.Dir == "":
		return errors.New("the lab needs a folder: give --dir")
	case o.Mounter != Fuse && o.Mounter != KRBD:
		return fmt.Errorf("unknown mounter %q: use fuse or krbd", o.Mounter)
	case o.TakeoverAfter < 0:
		return fmt.Errorf("takeover-after is %s: it cannot be negative", o.TakeoverAfter)
	case o.OSDs > 0 && o.OSDs < o.Replicas:
		return fmt.Errorf("%d replicas need as many OSDs, and osds is %d", o.Replicas, o.OSDs)
	}
	return errors.Join(
		checkCount("nodes", o.Nodes, 32), checkCount("controllers", o.Controllers, 8),
		checkCount("monitors", o.Monitors, 7), checkCount("osds", o.OSDs, 8))
}

func checkCount(name string, n, most int) error {
	if n < 1 || n > most {
		return fmt.Errorf("%s is %d: it must be from 1 to %d", name, n, most)
	}
	return nil
}

func (o *Options) findProgram(name string) (string, error) {
	if o.BinDir != "" {
		path, err := filepath.Abs(filepath.Join(o.BinDir, name))
		if err != nil {
			return "", err
		}
		return exec.LookPath(path)
	}
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), name)); err == nil {
		return path, nil
	}
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	return "", fmt.Errorf(`%s is neither in %s nor on PATH: "make build" builds it`, name, filepath.Dir(self))
}
