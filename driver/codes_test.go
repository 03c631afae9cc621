package driver

import (
	"errors"
	"fmt"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestEachKindOfErrorHasItsCode(t *testing.T) {
	table := map[volume.Kind]codes.Code{
		volume.ErrInvalid:         codes.InvalidArgument,
		volume.ErrNotFound:        codes.NotFound,
		volume.ErrExists:          codes.AlreadyExists,
		volume.ErrRefused:         codes.FailedPrecondition,
		volume.ErrExhausted:       codes.ResourceExhausted,
		volume.ErrOutOfRange:      codes.OutOfRange,
		volume.ErrDenied:          codes.PermissionDenied,
		volume.ErrUnauthenticated: codes.Unauthenticated,
		volume.ErrBusy:            codes.Aborted,
		volume.ErrConflict:        codes.Aborted,
		volume.ErrUnavailable:     codes.Unavailable,
	}
	if len(table) != len(codeOf) {
		t.Errorf("the test knows %d kinds, and the driver %d", len(table), len(codeOf))
	}
	for kind, want := range table {
		for form, err := range map[string]error{
			"bare":               kind,
			"wrapped":            fmt.Errorf("stage: %w", kind.Errorf("why")),
			"around other kinds": kind.Errorf("stage: %w", errors.Join(volume.ErrNotFound, volume.ErrBusy.Errorf("why"))),
		} {
			if got := status.Code(statusOf(err)); got != want {
				t.Errorf("%q, %s: got %s, want %s", kind, form, got, want)
			}
		}
	}
}

func TestAnErrorOfNoKindIsInternalAndOneLineOfUTF8(t *testing.T) {
	got := status.Convert(statusOf(errors.Join(errors.New("mkfs said \xff"), errors.New("undo failed"))))
	if got.Code() != codes.Internal || got.Message() != "mkfs said ?; undo failed" {
		t.Errorf("got %v", got)
	}
}

func TestAStatusKeepsItsCode(t *testing.T) {
	if got := status.Code(statusOf(status.Error(codes.Unimplemented, "no"))); got != codes.Unimplemented {
		t.Errorf("got %s", got)
	}
}
