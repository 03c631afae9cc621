package datapath

import (
	"encoding/json"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A plugin steers a running mapper by setting these attributes on its mount point.
const (
	limitsAttribute = "user.palisade.limits"
	pauseAttribute  = "user.palisade.pause"
	resumeAttribute = "user.palisade.resume"
)

// Limit has the mapper pace its requests.
func (f FUSE) Limit(name string, _ blockdev.Device, limits volume.Limits) error {
	encoded, err := json.Marshal(limits)
	if err != nil {
		return err
	}
	return f.steer(name, limitsAttribute, encoded)
}

// Pause has the mapper hold back new writes until Resume, and for at most PauseLimit.
func (f FUSE) Pause(name, token string) error { return f.steer(name, pauseAttribute, []byte(token)) }

// Resume ends a pause. It fails if that had already ended.
func (f FUSE) Resume(name, token string) error { return f.steer(name, resumeAttribute, []byte(token)) }

func (f FUSE) steer(name, attribute string, value []byte) error {
	err := error(syscall.EINTR)
	for errors.Is(err, syscall.EINTR) {
		err = syscall.Setxattr(f.dir(name).mountPoint(), attribute, value, 0)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EOPNOTSUPP):
		return volume.ErrRefused.Errorf("the volume's mapper is from a release that can neither limit nor pause I/O: restart its pod")
	case errors.Is(err, syscall.EBUSY):
		return volume.ErrBusy.Errorf("the volume is paused for another group snapshot: try again")
	case errors.Is(err, syscall.ESTALE):
		return volume.ErrBusy.Errorf("the volume went on writing after %s, before all snapshots were taken: try again", PauseLimit)
	}
	return volume.ErrUnavailable.Errorf("the volume's mapper does not answer: %w", err)
}

// SetXAttr is the mapper's end of steer.
func (f *imageFile) SetXAttr(_ <-chan struct{}, _ *fuse.SetXAttrIn, attribute string, value []byte) fuse.Status {
	switch attribute {
	case limitsAttribute:
		var limits volume.Limits
		if json.Unmarshal(value, &limits) != nil {
			return fuse.EINVAL
		}
		f.flow.limit(limits)
	case pauseAttribute:
		if !f.flow.hold(string(value)) {
			return fuse.EBUSY
		}
	case resumeAttribute:
		if !f.flow.release(string(value)) {
			return fuse.Status(syscall.ESTALE)
		}
	default:
		return fuse.ENOTSUP
	}
	return fuse.OK
}
