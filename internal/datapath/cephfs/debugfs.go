package cephfs

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// debugfs returns the path of a mount of debugfs that only this process has, so that the host need not have one.
var debugfs = sync.OnceValues(func() (string, error) {
	context, err := unix.Fsopen("debugfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(context) }()
	if err := unix.FsconfigCreate(context); err != nil {
		return "", err
	}
	mount, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY)
	return fmt.Sprintf("/proc/self/fd/%d", mount), err
})

// kernelStatus is what the kernel shows of one of its CephFS clients.
type kernelStatus struct {
	address     entity.Address
	blocklisted bool
	// folder is the client's in debugfs.
	folder string
}

// liveSession matches a line of the file mds_sessions for a session that has not ended.
var liveSession = regexp.MustCompile(`(?m)^mds\.\d+ (open|hung|restarting|reconnecting)$`)

// sessionEnded is known before blocklisted is, which takes another request to the MDS.
func (s kernelStatus) sessionEnded() bool {
	sessions, err := os.ReadFile(filepath.Join(s.folder, "mds_sessions"))
	return err == nil && !liveSession.Match(sessions)
}

// rejected reports whether an MDS has refused the client a new session. The client then fails its requests itself.
// Blocklisted does not say so, as an OSD's refusal sets that too.
func (s kernelStatus) rejected() bool {
	sessions, _ := os.ReadFile(filepath.Join(s.folder, "mds_sessions"))
	return bytes.Contains(sessions, []byte(" rejected\n")) && !liveSession.Match(sessions)
}

// The file reads "instance: client.4305 (3)10.0.0.2:0/2217216011\nblocklisted: false\n".
var statusPattern = regexp.MustCompile(`instance: client\.\d+ \(\d+\)(\S+)\s+blocklisted: (true|false)`)

func parseStatus(text string) (kernelStatus, error) {
	parts := statusPattern.FindStringSubmatch(text)
	if parts == nil {
		return kernelStatus{}, fmt.Errorf("the kernel shows a CephFS client as %.200q, which has no address", text)
	}
	address, err := entity.ParseAddress(parts[1])
	return kernelStatus{address: address, blocklisted: parts[2] == "true"}, err
}

// readStatus reads the folder of one client, which is named FSID.clientID.
func readStatus(root, client string) (kernelStatus, error) {
	folder := filepath.Join(root, "ceph", client)
	text, err := os.ReadFile(filepath.Join(folder, "status"))
	if err != nil {
		return kernelStatus{}, err
	}
	status, err := parseStatus(string(text))
	status.folder = folder
	return status, err
}

func addressOfMount(path string) (entity.Address, error) {
	root, rootErr := debugfs()
	fsid, fsidErr := attribute(path, "ceph.cluster_fsid")
	id, idErr := attribute(path, "ceph.client_id")
	if err := errors.Join(rootErr, fsidErr, idErr); err != nil {
		return "", fmt.Errorf("find the address of the kernel's client: %w", err)
	}
	status, err := readStatus(root, fsid+"."+id)
	return status.address, err
}

func attribute(path, name string) (string, error) {
	value := make([]byte, 64)
	size, err := unix.Getxattr(path, name, value)
	if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return string(value[:size]), nil
}

// kernelStatuses finds none where there is no debugfs, as no mount is made there.
func kernelStatuses() (all []kernelStatus, _ error) {
	root, unusable := debugfs()
	if unusable != nil {
		return nil, nil
	}
	clients, err := os.ReadDir(filepath.Join(root, "ceph"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, client := range clients {
		// Krbd's clients have no such file, and one that is being unmounted fails the read.
		status, readErr := readStatus(root, client.Name())
		if readErr == nil {
			all = append(all, status)
		} else if !errors.Is(readErr, fs.ErrNotExist) {
			err = readErr
		}
	}
	return all, err
}

// KernelClients returns the address of each CephFS client in this machine's kernel, Palisade's or not.
func KernelClients() (addresses []entity.Address, _ error) {
	all, err := kernelStatuses()
	for _, status := range all {
		addresses = append(addresses, status.address)
	}
	return addresses, err
}
