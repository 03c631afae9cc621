package controller

import (
	"log/slog"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

// The reasons of warnings.
const (
	ParameterIgnored = "ParameterIgnored"
	ExceedsPool      = "ExceedsPool"
)

// Warning says what is amiss in a request that succeeds.
type Warning struct {
	Reason string
	// Name is the CSI name of the volume, snapshot or group snapshot that is being made.
	Name string
	// Parameters are that request's. The sidecars add those that name the PVC or the snapshot.
	Parameters map[string]string
	// Handle is set instead of those two for a volume that exists.
	Handle  string
	Message string
}

// warn logs and reports the parameters of one source, such as a StorageClass, that are ignored.
func (s *Service) warn(about Warning, source string, warnings volume.Warnings) {
	if len(warnings) == 0 {
		return
	}
	about.Reason = ParameterIgnored
	about.Message = "in the " + source + ", " + strings.Join(warnings, "; ")
	subject := slog.String("name", about.Name)
	if about.Handle != "" {
		subject = slog.String("volume", about.Handle)
	}
	slog.Warn("ignoring parameters", subject, "detail", about.Message)
	if s.onWarning != nil {
		s.onWarning(about)
	}
}
