package krbd

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/luks"
)

// These ask the kernel and not its version, as distributions port features back. The rbd module must be loaded.

// CheckKey returns why this kernel cannot log in with a key, or nil.
func (Mapper) CheckKey(login ceph.Login) error {
	kind := login.Key.Type()
	if kind == ceph.KeyAES {
		return nil
	}
	if err := withKernelKey(datapath.NewName(), login.Key, func() error { return nil }); err != nil {
		return fmt.Errorf("the key of client.%s has the type %s, which krbd takes only from Linux 7.0 (%w); "+
			`"palisade setup --key-type aes" makes one that any kernel takes`, login.User, kind, err)
	}
	return nil
}

// Supports returns why this kernel cannot map as requested, though librbd could, or nil.
func (m Mapper) Supports(request datapath.Request) error {
	if mode, chosen := request.Options.MapOption("ms_mode"); !kernelHasMsgr2() {
		switch {
		case chosen && mode != "legacy":
			return fmt.Errorf("the class's mapOptions or Ceph's settings ask for ms_mode=%s, "+
				"and krbd has msgr2 only from Linux 5.11", mode)
		case len(request.Monitors.V1) == 0:
			return errors.New("the monitors speak only msgr2, which krbd has only from Linux 5.11")
		}
	}
	if request.Encrypted {
		if err := luks.Probe(); err != nil {
			return err
		}
	}
	return m.CheckKey(request.Login)
}

var kernelHasMsgr2 = sync.OnceValue(func() bool { return kernelTakes("ms_mode=crc") })

// kernelTakes has the kernel parse a checked map option, and then the name of a key that does not exist. That ends
// the map before it connects: with EPERM for the key, or earlier with EINVAL for the option.
func kernelTakes(option string) bool {
	err := writeAttribute(busFile("add"), "127.0.0.1 "+option+",key="+datapath.NewName()+"-probe pool image -")
	return !errors.Is(err, unix.EINVAL)
}
