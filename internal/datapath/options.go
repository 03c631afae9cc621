package datapath

import (
	"log/slog"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/volume"
)

// AddDefaults adds Ceph's defaults to the volume's map options. As with "rbd map", the volume's own win.
//
// A default that a class could not have is left out with a warning: it may be meant for other clients of the cluster.
// One that seems to be about encryption is refused instead, as the mapping would otherwise be in plain text.
func (r *Request) AddDefaults(defaults rbd.MapDefaults) error {
	for _, option := range volume.SplitList(defaults.Options) {
		name, _, _ := strings.Cut(option, "=")
		if _, own := r.Options.MapOption(name); own {
			continue
		}
		switch err := volume.CheckMapOptions([]string{option}); {
		case option == "exclusive", option == "lock_on_read":
			// A shared volume has no lock, and a holder that keeps it stops snapshots and growth.
			slog.Warn(leftOut, "option", option, "because", "only a class may change how a volume is locked")
		case err == nil:
			r.defaults = append(r.defaults, option)
		case strings.Contains(option, "ms_mode"), strings.Contains(option, "secure"):
			return volume.ErrRefused.Errorf(
				`Ceph's rbd_default_map_options has %.64q: correct it with "ceph config" or "rbd config" (%w)`,
				option, err)
		default:
			slog.Warn(leftOut, "because", err)
		}
	}
	r.Options.MapOptions = slices.Concat(r.defaults, r.Options.MapOptions)
	// Every other client of such a cluster encrypts, though "rbd map" does not read this setting.
	if _, chosen := r.Options.MapOption("ms_mode"); !chosen && strings.TrimSpace(defaults.ClientMode) == "secure" {
		r.Options.MapOptions = append(r.Options.MapOptions, "ms_mode=secure")
	}
	return nil
}

const leftOut = "leaving out one of Ceph's rbd_default_map_options"

// WithoutUnknownDefaults returns the map options, less the defaults that the kernel would fail the map for.
// It keeps ms_mode, which is never given up.
func (r Request) WithoutUnknownDefaults(kernelTakes func(option string) bool) []string {
	return slices.DeleteFunc(slices.Clone(r.Options.MapOptions), func(option string) bool {
		if !slices.Contains(r.defaults, option) || strings.HasPrefix(option, "ms_mode=") || kernelTakes(option) {
			return false
		}
		slog.Warn(leftOut, "option", option, "because", "this kernel does not take it")
		return true
	})
}

// WantsEncryption reports whether ms_mode is secure or prefer-secure.
func (r Request) WantsEncryption() bool {
	mode, _ := r.Options.MapOption("ms_mode")
	return strings.HasSuffix(mode, "secure")
}

// CheckMsgr2 refuses a request for msgr2 that the cluster cannot meet. To an OSD without it,
// librbd would speak plain text, and krbd nothing at all.
func (r Request) CheckMsgr2() error {
	mode, _ := r.Options.MapOption("ms_mode")
	asked := "the class's mapOptions or Ceph's settings ask for ms_mode=" + mode
	if r.Volume.OnCephFS() {
		asked = "kernelMountOptions or Ceph's settings ask for ms_mode=" + mode
	}
	switch {
	case len(r.Monitors.V2) == 0:
		return volume.ErrRefused.Errorf(`%s, but no monitor of %s has msgr2: run "ceph mon enable-msgr2"`,
			asked, r.Login.Cluster)
	case len(r.Msgr1OSDs) > 0:
		return volume.ErrRefused.Errorf("%s, but the OSDs %v have no msgr2: restart them with ms_bind_msgr2 on",
			asked, r.Msgr1OSDs)
	}
	return nil
}

// KernelMonitors returns the monitors in the one protocol that the kernel is to speak, and the option that asks for it
// where the request has none.
func (r Request) KernelMonitors(hasMsgr2 bool) (monitors, options []string, _ error) {
	monitors = r.Monitors.V1
	switch mode, chosen := r.Options.MapOption("ms_mode"); {
	case chosen && mode != "legacy":
		if err := r.CheckMsgr2(); err != nil {
			return nil, nil, err
		}
		monitors = r.Monitors.V2
	case !chosen && hasMsgr2 && len(r.Monitors.V2) >= len(monitors) && len(r.Msgr1OSDs) == 0:
		monitors, options = r.Monitors.V2, []string{"ms_mode=prefer-crc"}
	}
	if len(monitors) == 0 {
		return nil, nil, volume.ErrRefused.Errorf(
			"no monitor of %s has msgr1, which ms_mode=legacy or an OSD without msgr2 needs", r.Login.Cluster)
	}
	return monitors, options, nil
}

// LibrbdLogin returns the login of a mapper. Librados speaks plain msgr1 to a monitor that is given
// with port 6789, whatever its settings, so one that must encrypt gets the monitors' msgr2 addresses.
func (r Request) LibrbdLogin() (ceph.Login, error) {
	login := r.Login
	if !r.WantsEncryption() {
		return login, nil
	}
	if err := r.CheckMsgr2(); err != nil {
		return login, err
	}
	login.Cluster.Monitors = nil
	for _, address := range r.Monitors.V2 {
		login.Cluster.Monitors = append(login.Cluster.Monitors, "v2:"+address)
	}
	return login, nil
}
