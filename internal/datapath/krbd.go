package datapath

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/volume"
)

const rbdBus = "/sys/bus/rbd"

// KRBD maps through the kernel's sysfs interface.
type KRBD struct {
	// HostCgroups, where set, is the host's /sys/fs/cgroup, through which limits are set.
	HostCgroups string
}

// Probe loads the rbd module if need be, and returns why krbd cannot be used from here, or nil.
func (KRBD) Probe() error {
	if _, err := os.Stat(rbdBus); err != nil {
		if err := exec.Run("modprobe", "rbd"); err != nil {
			return fmt.Errorf("the kernel's rbd module is not loaded: %w", err)
		}
	}
	file, err := os.OpenFile(busFile("add"), os.O_WRONLY, 0)
	if err != nil {
		return fmt.Errorf("the kernel's rbd module cannot be driven from here: %w", err)
	}
	return file.Close()
}

func busFile(verb string) string {
	path := filepath.Join(rbdBus, verb)
	if _, err := os.Stat(path + "_single_major"); err == nil {
		return path + "_single_major"
	}
	return path
}

func writeAttribute(path, text string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	_, err = unix.Write(fd, []byte(text))
	return err
}

// Map maps the image. The kernel takes the lock here, but writes nothing until somebody uses the device.
func (KRBD) Map(name string, request Request, register func(entity.Address) error) (blockdev.Device, error) {
	request.Options.MapOptions = request.withoutUnknownDefaults(kernelTakes)
	line, err := mapLine(name, request, kernelHasMsgr2())
	if err != nil {
		return "", err
	}
	if err := withKernelKey(name, request.Login.Key, func() error { return writeAttribute(busFile("add"), line) }); err != nil {
		return "", explainMap(request, err)
	}
	failpoint.Reach("stage.client")
	number := findRBD(name)
	if number == "" {
		return "", fmt.Errorf("krbd mapped %s/%s, but %s/devices does not list it", request.Pool, request.Image, rbdBus)
	}
	// The kernel maps by name, and a name can pass to another image.
	if id, err := number.attribute("image_id"); err != nil || id != request.Volume.Image {
		return "", volume.ErrRefused.Errorf("image %s/%s has id %q, not the volume's %s", request.Pool, request.Image, id, request.Volume.Image)
	}
	text, err := number.attribute("client_addr")
	if err != nil {
		return "", err
	}
	address, err := entity.ParseAddress(text)
	if err != nil {
		return "", err
	}
	if err := register(address); err != nil {
		return "", err
	}
	return number.device(), number.device().EnsureNode()
}

// mapLine builds what the kernel parses. Every part is checked here again, whatever it was before it was stored.
func mapLine(name string, request Request, hasMsgr2 bool) (string, error) {
	if err := errors.Join(volume.CheckMapOptions(request.Options.MapOptions), volume.CheckWord("pool", request.Pool),
		volume.CheckWord("imageName", request.Image), volume.CheckWord("userID", request.Login.User)); err != nil {
		return "", err
	}
	options := []string{"name=" + request.Login.User, "key=" + name, "lock_timeout=30"}
	if namespace := request.Volume.Namespace; namespace != "" {
		options = append(options, "_pool_ns="+namespace)
	}
	monitors := request.Monitors.V1
	switch mode, chosen := request.Options.MapOption("ms_mode"); {
	case chosen && mode != "legacy":
		if err := request.checkMsgr2(); err != nil {
			return "", err
		}
		monitors = request.Monitors.V2
	case !chosen && hasMsgr2 && len(request.Monitors.V2) >= len(monitors) && len(request.Msgr1OSDs) == 0:
		monitors, options = request.Monitors.V2, append(options, "ms_mode=prefer-crc")
	}
	if len(monitors) == 0 {
		return "", volume.ErrRefused.Errorf(
			"no monitor of %s has msgr1, which ms_mode=legacy or an OSD without msgr2 needs", request.Login.Cluster)
	}
	options = append(options, request.Options.MapOptions...)
	if !hasMsgr2 { // such a kernel speaks msgr1, and does not know the option that asks for it
		options = slices.DeleteFunc(options, func(option string) bool { return option == "ms_mode=legacy" })
	}
	if request.ReadOnly {
		options = slices.DeleteFunc(options, func(option string) bool { return option == "exclusive" || option == "lock_on_read" })
		options = append(options, "ro")
	}
	options = append(options, "noshare") // last, as the last word wins
	return fmt.Sprintf("%s %s %s %s -", strings.Join(monitors, ","), strings.Join(options, ","), request.Pool, request.Image), nil
}

// withKernelKey runs use on a thread whose keyring has the key, and that ends afterwards.
// So the key is not in the map line, which sysfs goes on showing.
func withKernelKey(name string, key ceph.Key, use func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		serial, err := unix.AddKey("ceph", name, key.Bytes(), unix.KEY_SPEC_THREAD_KEYRING)
		if err != nil {
			done <- fmt.Errorf("hand the key to the kernel: %s", err.Error()) // its errno is not the map's
			return
		}
		err = use()
		_, _ = unix.KeyctlInt(unix.KEYCTL_INVALIDATE, serial, 0, 0, 0) // the kernel's client has its copy
		done <- err
	}()
	return <-done
}

func explainMap(request Request, err error) error {
	err = fmt.Errorf("krbd could not map %s/%s: %w", request.Pool, request.Image, err)
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ETIMEDOUT, unix.EIO, unix.EHOSTUNREACH, unix.ESHUTDOWN:
		return volume.ErrUnavailable.Errorf("%w: no answer from %s, or from the holder of the image's lock", err, request.Login.Cluster)
	case unix.EPERM, unix.EACCES:
		return volume.ErrDenied.Errorf("%w: check the key and caps of client.%s", err, request.Login.User)
	case unix.ENXIO, unix.EINVAL:
		return volume.ErrRefused.Errorf("%w: this kernel may lack one of the image's features or mapOptions; its log says which", err)
	case unix.EROFS, unix.EBUSY:
		return volume.ErrRefused.Errorf(`%w: another client holds its lock; "palisade who %s" names it`, err, request.Image)
	default:
		return err
	}
}

// rbdNumber is a mapping's number in sysfs.
type rbdNumber string

func (n rbdNumber) attribute(name string) (string, error) {
	return blockdev.ReadAttribute(filepath.Join(rbdBus, "devices", string(n), name))
}

func (n rbdNumber) device() blockdev.Device { return blockdev.Device("rbd" + n) }

// named goes by the key's name, which the kernel shows with the rest of the map line.
func (n rbdNumber) named(name string) bool {
	line, _ := n.attribute("config_info")
	return strings.Contains(line, ",key="+name+",")
}

func findRBD(name string) rbdNumber {
	entries, _ := os.ReadDir(filepath.Join(rbdBus, "devices"))
	for _, entry := range entries {
		if number := rbdNumber(entry.Name()); number.named(name) {
			return number
		}
	}
	return ""
}

// Check reports a mapping that somebody removed.
func (KRBD) Check(name string, device blockdev.Device) error {
	if !rbdNumber(strings.TrimPrefix(string(device), "rbd")).named(name) {
		return fmt.Errorf("%s has been unmapped", device.Path())
	}
	return nil
}

// Refresh has the kernel reread the image's header.
func (KRBD) Refresh(name string) error {
	return writeAttribute(filepath.Join(rbdBus, "devices", string(findRBD(name)), "refresh"), "1")
}

// Unmap removes the mapping. The kernel first waits for its requests, so it can hang in a partition.
func (KRBD) Unmap(name string, force bool) (bool, error) {
	number := findRBD(name)
	if number == "" {
		return false, nil
	}
	line, flushed := string(number)+" force", false
	if !force {
		line, flushed = string(number), number.device().EnsureNode() == nil && number.device().Flush() == nil
	}
	for deadline := time.Now().Add(blockdev.ClosePatience); number.named(name); time.Sleep(20 * time.Millisecond) {
		err := writeAttribute(busFile("remove"), line)
		switch {
		case err == nil:
			return flushed, nil
		case !errors.Is(err, unix.EBUSY):
			return false, fmt.Errorf("unmap %s: %w", number.device().Path(), err)
		case time.Now().After(deadline):
			return false, fmt.Errorf("%s: %w", number.device().Path(), blockdev.ErrInUse)
		}
	}
	return false, nil
}
