package driver

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/volume"
)

// codeOf is the one table from errors to gRPC codes. An error of no kind is INTERNAL.
var codeOf = map[volume.Kind]codes.Code{
	volume.ErrInvalid:     codes.InvalidArgument,
	volume.ErrNotFound:    codes.NotFound,
	volume.ErrExists:      codes.AlreadyExists,
	volume.ErrRefused:     codes.FailedPrecondition,
	volume.ErrExhausted:   codes.ResourceExhausted,
	volume.ErrOutOfRange:  codes.OutOfRange,
	volume.ErrDenied:      codes.PermissionDenied,
	volume.ErrBusy:        codes.Aborted,
	volume.ErrConflict:    codes.Aborted,
	volume.ErrUnavailable: codes.Unavailable,

	volume.ErrUnauthenticated: codes.Unauthenticated,
}

func statusOf(err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	code, known := codeOf[volume.KindOf(err)]
	if !known {
		code = codes.Internal
	}
	return status.Error(code, strings.ReplaceAll(strings.ToValidUTF8(err.Error(), "?"), "\n", "; "))
}
