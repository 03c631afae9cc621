package rbd

/*
#cgo LDFLAGS: -lrbd
#include <stdlib.h>
#include <rbd/librbd.h>
*/
import "C"

import (
	"errors"
	"maps"
	"slices"
	"syscall"
	"unsafe"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
)

const (
	mapOptionsSetting = "rbd_default_map_options"
	clientModeSetting = "ms_client_mode"
)

// MapDefaults are Ceph's own settings for mapping an image.
type MapDefaults struct {
	// Options is rbd_default_map_options as "rbd map" finds it: the image's, or else the pool's, or else the cluster's.
	Options string
	// ClientMode is ms_client_mode, such as "crc secure".
	ClientMode string
}

// MapDefaults reads the settings that apply to an image and to this connection's user.
func (i Image) MapDefaults() (defaults MapDefaults, err error) {
	current, err := i.Pool.Link.CurrentOptions(mapOptionsSetting, clientModeSetting)
	if err != nil {
		return defaults, err
	}
	defaults = MapDefaults{Options: current[mapOptionsSetting], ClientMode: current[clientModeSetting]}
	err = i.call("read the settings of", func() error {
		options, overridden, err := i.override(mapOptionsSetting)
		if overridden {
			defaults.Options = options
		}
		return err
	})
	return defaults, err
}

// override returns what "rbd config image set" or "rbd config pool set" has given a setting. Go-ceph cannot.
func (i Image) override(setting string) (value string, overridden bool, err error) {
	id := C.CString(i.ID)
	defer C.free(unsafe.Pointer(id))
	var image C.rbd_image_t
	if err := ceph.Result(C.rbd_open_by_id_read_only(ioctxOf(i.Pool.IO()), id, &image, nil)); err != nil {
		return "", false, err
	}
	defer C.rbd_close(image)
	var options []C.rbd_config_option_t
	count := C.int(128)
	for err = syscall.ERANGE; errors.Is(err, syscall.ERANGE); { // which sets count to what is needed
		options = make([]C.rbd_config_option_t, count)
		err = ceph.Result(C.rbd_config_image_list(image, &options[0], &count))
	}
	if err != nil {
		return "", false, err
	}
	defer C.rbd_config_image_list_cleanup(&options[0], count)
	for _, option := range options[:count] {
		if C.GoString(option.name) == setting && option.source != C.RBD_CONFIG_SOURCE_CONFIG {
			return C.GoString(option.value), true, nil
		}
	}
	return "", false, nil
}

// PinSettings stores the safety settings in the image, as "rbd config image set" would. A client's own options override
// the cluster's, but a pool's settings override the client's, and only the image's override those.
func (i Image) PinSettings() error {
	wanted := map[string][]byte{}
	for name, value := range ceph.SafetySettings() {
		wanted["metadata_conf_"+name] = []byte(value)
	}
	stored, err := omap.Of(i.Pool, headerOf(i.ID)).GetAll(slices.Collect(maps.Keys(wanted))...)
	if err != nil || maps.EqualFunc(stored, wanted, func(a string, b []byte) bool { return a == string(b) }) {
		return err
	}
	// Not through librbd, which would open the image with the pool's settings, and take its lock.
	return i.setInHeader(wanted)
}
