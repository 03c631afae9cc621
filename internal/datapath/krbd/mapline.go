package krbd

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/volume"
)

// mapLine builds what the kernel parses. It checks every part again, as a stored one may have been edited.
func mapLine(name string, request datapath.Request, hasMsgr2 bool) (string, error) {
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
		if err := request.CheckMsgr2(); err != nil {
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
		takesLock := func(option string) bool { return option == "exclusive" || option == "lock_on_read" }
		options = slices.DeleteFunc(options, takesLock)
		options = append(options, "ro")
	}
	options = append(options, "noshare") // last, so that no other option overrides it
	return fmt.Sprintf("%s %s %s %s -",
		strings.Join(monitors, ","), strings.Join(options, ","), request.Pool, request.Image), nil
}
