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
	monitors, protocol, err := request.KernelMonitors(hasMsgr2)
	if err != nil {
		return "", err
	}
	options = slices.Concat(options, protocol, request.Options.MapOptions)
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
