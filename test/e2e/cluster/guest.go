package cluster

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/palisade-csi/palisade/internal/lab/guest"
)

//go:embed guest.sh
var guestInit []byte

// PrepareGuest returns a guest's image. The first time it downloads a kernel, so call it before Isolate too.
func PrepareGuest(ctx context.Context) (guest.Image, error) {
	return guest.PrepareWith(ctx, guestInit, "overlay veth bridge", func(step string) { log.Print(step) })
}

// JoinAsGuest is Join for a node that runs the distribution's kernel under QEMU, and so has krbd and cgroup v2.
// It reaches Services through the gateway node. Of a host's methods, only Cut and Heal work on it. Stop ends it.
func (h *Host) JoinAsGuest(ctx context.Context, gateway *Host, images ...string) (stop func(), err error) {
	image, err := PrepareGuest(ctx)
	if err != nil {
		return nil, err
	}
	if err := h.makeGuestDisk(images); err != nil {
		return nil, err
	}
	if _, err := gateway.Run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"); err != nil {
		return nil, err
	}
	start := fmt.Sprintf("hostname %s; ip link set lo up; ip addr add %s/24 dev eth0; ip link set eth0 up; ip route add %s via %s\n",
		h.Name, h.Address, serviceNetwork, gateway.Address)
	for _, s := range h.services {
		if s.name != "kube-proxy" {
			start += fmt.Sprintf("(while :; do %s || sleep 1; done) >%s.log 2>&1 &\n", strings.Join(s.command, " "), h.Path("/var/log/"+s.name))
		}
	}
	console, err := os.Create(h.Path("/var/log/console.log"))
	if err = errors.Join(err, os.WriteFile(filepath.Join(h.dir(), "start"), []byte(start), 0o600),
		ip("tuntap", "add", h.Name, "mode", "tap"), ip("link", "set", h.Name, "up", "master", bridge)); err != nil {
		return nil, err
	}
	defer console.Close()
	// By default every guest has the same.
	mac := net.HardwareAddr(append([]byte{2, 0}, net.ParseIP(h.Address).To4()...)).String()
	argv := append(image.Boot(3072, "NODE="+h.Name+" SHARED="+h.cluster.Dir),
		"-drive", "file="+h.disk()+",format=raw,if=virtio,cache=unsafe",
		"-netdev", "tap,script=no,downscript=no,id=cable,ifname="+h.Name, "-device", "virtio-net-pci,romfile=,netdev=cable,mac="+mac)
	argv = append(argv, guest.Shares("usr,path=/usr,readonly=on", "etc,path=/etc,readonly=on",
		"programs,readonly=on,path="+h.cluster.program(""), "shared,path="+h.cluster.Dir)...)
	// An emulated machine that is short of CPU misses its heartbeats and probes.
	qemu := exec.Command("nice", append([]string{"-n", "-5"}, argv...)...)
	qemu.Stdout, qemu.Stderr, qemu.SysProcAttr = console, console, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := qemu.Start(); err != nil {
		return nil, err
	}
	stop = func() { _, _ = qemu.Process.Kill(), qemu.Wait() }
	if err := h.awaitReady(); err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

func (h *Host) disk() string { return filepath.Join(h.dir(), "disk.img") }

// makeGuestDisk unpacks the images on this machine's kernel, which is much quicker at it than an emulated one.
func (h *Host) makeGuestDisk(images []string) error {
	services := h.services
	defer func() { h.services = services }()
	h.services = services[:1] // containerd
	if err := errors.Join(h.load(images), h.Kill()); err != nil {
		return err
	}
	_, err := output(exec.Command("mkfs.ext4", "-q", "-d", h.Path("/var/lib"), h.disk(), "4G"))
	return err
}
