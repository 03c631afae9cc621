// Package krbd is the data path through the kernel's rbd module.
package krbd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/luks"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Bus is the rbd module's folder in sysfs.
const Bus = "/sys/bus/rbd"

// Mapper maps through the kernel's sysfs interface.
type Mapper struct {
	// HostCgroups, where set, is the host's /sys/fs/cgroup, through which limits are set.
	HostCgroups string
}

// Probe loads the rbd module if need be, and returns why krbd cannot be used from here, or nil.
func (Mapper) Probe() error {
	if _, err := os.Stat(Bus); err != nil {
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

// Map maps the image. The kernel takes the lock here, but writes nothing until somebody uses the device.
func (Mapper) Map(name string, request datapath.Request, register datapath.Register) (blockdev.Device, error) {
	request.Options.MapOptions = request.WithoutUnknownDefaults(kernelTakes)
	line, err := mapLine(name, request, kernelHasMsgr2())
	if err != nil {
		return "", err
	}
	add := func() error { return writeAttribute(busFile("add"), line) }
	if err := withKernelKey(name, request.Login.Key, add); err != nil {
		return "", explainMap(request, err)
	}
	failpoint.Reach("stage.client")
	number := findRBD(name)
	if number == "" {
		return "", fmt.Errorf("krbd mapped %s/%s, but %s/devices does not list it", request.Pool, request.Image, Bus)
	}
	// The kernel maps by name, and a name can pass to another image.
	if id, err := number.attribute("image_id"); err != nil || id != request.Volume.Image {
		return "", volume.ErrRefused.Errorf("image %s/%s has id %q, not the volume's %s",
			request.Pool, request.Image, id, request.Volume.Image)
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

// withKernelKey runs use on a thread whose keyring has the key, and that ends afterwards.
// So the key is not in the map line, which sysfs goes on showing.
func withKernelKey(name string, key ceph.Key, use func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		serial, err := unix.AddKey("ceph", name, key.Bytes(), unix.KEY_SPEC_THREAD_KEYRING)
		if err != nil {
			done <- fmt.Errorf("hand the key to the kernel: %s", err.Error()) // no %w: explainMap must not see it
			return
		}
		err = use()
		_, _ = unix.KeyctlInt(unix.KEYCTL_INVALIDATE, serial, 0, 0, 0) // the kernel's client has its copy
		done <- err
	}()
	return <-done
}

func explainMap(request datapath.Request, err error) error {
	err = fmt.Errorf("krbd could not map %s/%s: %w", request.Pool, request.Image, err)
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ETIMEDOUT, unix.EIO, unix.EHOSTUNREACH, unix.ESHUTDOWN:
		return volume.ErrUnavailable.Errorf("%w: no answer from %s, or from the holder of the image's lock",
			err, request.Login.Cluster)
	case unix.EPERM, unix.EACCES:
		return volume.ErrDenied.Errorf("%w: check the key and caps of client.%s", err, request.Login.User)
	case unix.ENXIO, unix.EINVAL:
		return volume.ErrRefused.Errorf(
			"%w: this kernel may lack one of the image's features or mapOptions; its log says which", err)
	case unix.EROFS, unix.EBUSY:
		return volume.ErrRefused.Errorf(`%w: another client holds its lock; "palisade who %s" names it`,
			err, request.Image)
	default:
		return err
	}
}

// Ciphertext returns the mapping's own device.
func (Mapper) Ciphertext(name string) string { return findRBD(name).device().Path() }

// Decrypt puts dm-crypt over the mapping's device, under the mapping's name.
func (Mapper) Decrypt(name string, how datapath.Decryption) (blockdev.Device, error) {
	return luks.Open(name, findRBD(name).device(), how.Key, how.ReadOnly)
}

// Check reports a mapping that somebody removed.
func (Mapper) Check(name string, device blockdev.Device) error {
	number := numberOf(device)
	if luks.NameOf(device) == name {
		number = findRBD(name)
	}
	if !number.named(name) {
		return fmt.Errorf("%s has been unmapped", device.Path())
	}
	return nil
}

// Refresh has the kernel reread the image's header.
func (Mapper) Refresh(name string) error {
	number := findRBD(name)
	if err := writeAttribute(filepath.Join(Bus, "devices", string(number), "refresh"), "1"); err != nil {
		return err
	}
	return luks.Grow(name, number.device())
}

// Unmap removes the mapping and its dm-crypt. The kernel first waits for its requests, so it can hang in a partition.
func (Mapper) Unmap(name string, force bool) (bool, error) {
	if force {
		// The mapping goes first, so that whatever waits in dm-crypt gets its error.
		if _, err := unmapRBD(name, true); err != nil {
			return false, err
		}
		return false, luks.Close(name, true)
	}
	if err := luks.Close(name, false); err != nil {
		return false, err
	}
	return unmapRBD(name, false)
}

func unmapRBD(name string, force bool) (bool, error) {
	number := findRBD(name)
	if number == "" {
		return false, nil
	}
	line, flushed := string(number)+" force", false
	if !force {
		line = string(number)
		flushed = number.device().EnsureNode() == nil && number.device().Flush() == nil
	}
	deadline := time.Now().Add(blockdev.ClosePatience)
	for ; number.named(name); time.Sleep(20 * time.Millisecond) {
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
