package fuse

import (
	"encoding/json"
	"errors"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A plugin controls a running mapper by setting these attributes on its mount point.
const (
	limitsAttribute = "user.palisade.limits"
	pauseAttribute  = "user.palisade.pause"
	resumeAttribute = "user.palisade.resume"
	// The value of this one is the key, which so goes from one process's memory to the other's.
	decryptAttribute = "user.palisade.decrypt"
)

// Limit has the mapper pace its requests.
func (m Mapper) Limit(name string, _ blockdev.Device, limits volume.Limits) error {
	encoded, err := json.Marshal(limits)
	if err != nil {
		return err
	}
	return m.control(name, limitsAttribute, encoded)
}

// Pause has the mapper hold back new writes until Resume, and for at most PauseLimit.
func (m Mapper) Pause(name, token string) error {
	return m.control(name, pauseAttribute, []byte(token))
}

// Resume ends a pause. It fails if that had already ended.
func (m Mapper) Resume(name, token string) error {
	return m.control(name, resumeAttribute, []byte(token))
}

func (m Mapper) setAttribute(name, attribute string, value []byte) error {
	err := error(syscall.EINTR)
	for errors.Is(err, syscall.EINTR) {
		err = syscall.Setxattr(m.dir(name).mountPoint(), attribute, value, 0)
	}
	return err
}

func (m Mapper) control(name, attribute string, value []byte) error {
	err := m.setAttribute(name, attribute, value)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EOPNOTSUPP):
		return volume.ErrRefused.Errorf(
			"the volume's mapper is from a release that can neither limit nor pause I/O: restart its pod")
	case errors.Is(err, syscall.EBUSY):
		return volume.ErrBusy.Errorf("the volume is paused for another group snapshot: try again")
	case errors.Is(err, syscall.ESTALE):
		return volume.ErrBusy.Errorf(
			"the volume went on writing after %s, before all snapshots were taken: try again", PauseLimit)
	}
	return volume.ErrUnavailable.Errorf("the volume's mapper does not answer: %w", err)
}

// SetXAttr is the mapper's end of control.
func (f *imageFile) SetXAttr(_ <-chan struct{}, _ *gofuse.SetXAttrIn, name string, value []byte) gofuse.Status {
	switch name {
	case limitsAttribute:
		var limits volume.Limits
		if json.Unmarshal(value, &limits) != nil {
			return gofuse.EINVAL
		}
		f.flow.limit(limits)
	case pauseAttribute:
		if !f.flow.hold(string(value)) {
			return gofuse.EBUSY
		}
	case resumeAttribute:
		if !f.flow.release(string(value)) {
			return gofuse.Status(syscall.ESTALE)
		}
	case decryptAttribute:
		err := f.disk.Decrypt(value, f.readOnly)
		if errors.Is(err, syscall.EPERM) {
			return gofuse.EPERM
		} else if err != nil {
			return f.failed("decrypt", err)
		}
	default:
		return gofuse.ENOTSUP
	}
	return gofuse.OK
}
