package discover

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath/cephfs"
	"github.com/palisade-csi/palisade/internal/datapath/daemon"
	"github.com/palisade-csi/palisade/internal/datapath/fuse"
	"github.com/palisade-csi/palisade/internal/datapath/krbd"
)

// Remains is all that is left of any mapping on this machine, whether or not the mapping still works.
type Remains struct {
	// Names are those of the mappings that have a device or a mapper process.
	Names []string
	// KernelClients are those of every krbd device and kernel mount of CephFS, Palisade's or not.
	KernelClients []entity.Address
}

// The kernel keeps a thread "rbdN-tasks" for as long as device N has its client. Some releases cut the name short.
var rbdThreadName = regexp.MustCompile(`^(?:kworker/R-)?rbd(\d+)(?:-[a-z]*)?$`)

// FindRemains asks the kernel, so it also finds what is missing from the state folder.
// It fails if there is something that it cannot put a name to, as that could be any mapping.
func FindRemains(mappers fuse.Mapper) (Remains, error) {
	mounts, mountsErr := cephfs.KernelClients()
	remains, err := findRemains("/proc", krbd.Bus, mappers)
	remains.KernelClients = append(remains.KernelClients, mounts...)
	return remains, errors.Join(mountsErr, err)
}

func findRemains(procDir, busDir string, mappers fuse.Mapper) (Remains, error) {
	remains := Remains{Names: Names()}
	// Devices come before threads: one that is unmapped in between then still counts, by its address.
	devices, err := remains.addKernelClients(busDir)
	if err != nil {
		return Remains{}, err
	}
	processErr := remains.addProcesses(procDir, devices)
	running, lockErr := mappers.Running()
	if err := errors.Join(processErr, lockErr); err != nil {
		return Remains{}, err
	}
	remains.Names = append(remains.Names, running...)
	return remains, nil
}

// addKernelClients returns the numbers of the krbd devices.
func (r *Remains) addKernelClients(busDir string) (numbers []string, _ error) {
	entries, err := os.ReadDir(filepath.Join(busDir, "devices"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		text, err := os.ReadFile(filepath.Join(busDir, "devices", entry.Name(), "client_addr"))
		if err != nil {
			return nil, err
		}
		address, err := entity.ParseAddress(string(text))
		if err != nil {
			return nil, err
		}
		r.KernelClients = append(r.KernelClients, address)
		numbers = append(numbers, entry.Name())
	}
	return numbers, nil
}

// addProcesses finds the mappers, also those that are stopped or have lost their device and folder.
func (r *Remains) addProcesses(procDir string, devices []string) error {
	entries, err := os.ReadDir(procDir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if _, err := strconv.Atoi(entry.Name()); err != nil {
			continue
		}
		dir := filepath.Join(procDir, entry.Name())
		text, err := os.ReadFile(filepath.Join(dir, "comm"))
		comm := strings.TrimSpace(string(text))
		if thread := rbdThreadName.FindStringSubmatch(comm); thread != nil {
			i := slices.Index(devices, thread[1])
			if i < 0 {
				return fmt.Errorf(
					"krbd device %s is being mapped, or was unmapped and still has its client", thread[1])
			}
			devices = slices.Delete(devices, i, i+1) // two names may be cut to the same number
		}
		if comm == daemon.ProcessName || comm == "exe" { // the name that a mapper starts with
			err = r.addMapper(dir, comm)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ESRCH) {
			return err
		}
	}
	return nil
}

func (r *Remains) addMapper(dir, comm string) error {
	line, err := os.ReadFile(filepath.Join(dir, "cmdline"))
	if err != nil {
		return err
	}
	args := strings.Split(string(line), "\x00")
	if len(args) > 2 && (args[1] == fuse.Command || args[1] == cephfs.Command) {
		r.Names = append(r.Names, filepath.Base(args[2]))
		return nil
	}
	if comm != daemon.ProcessName {
		return nil
	}
	// A process that is exiting has no command line, and keeps its sockets until its last thread has ended.
	status, err := os.ReadFile(filepath.Join(dir, "status"))
	isZombie := strings.Contains(string(status), "\nState:\tZ")
	if err != nil || isZombie && strings.Contains(string(status), "\nThreads:\t1\n") {
		return err
	}
	return fmt.Errorf("mapper %s has not finished exiting", filepath.Base(dir))
}
