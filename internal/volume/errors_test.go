package volume_test

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestAnErrorHasOneKindAndKeepsItsCause(t *testing.T) {
	inner := volume.ErrNotFound.Errorf("read: %w", &fs.PathError{Op: "open", Path: "key", Err: syscall.ENOENT})
	err := fmt.Errorf("stage: %w", volume.ErrRefused.Errorf("the credentials: %w", inner))
	if !errors.Is(err, volume.ErrRefused) || volume.KindOf(err) != volume.ErrRefused || errors.Is(err, volume.ErrNotFound) {
		t.Errorf("%v should be refused, and nothing else", err)
	}
	if _, found := errors.AsType[*fs.PathError](err); !found || !errors.Is(err, syscall.ENOENT) {
		t.Errorf("%v has lost its cause", err)
	}
}

func TestNotFoundIsIgnoredOnlyAlone(t *testing.T) {
	gone, silent := volume.ErrNotFound.Errorf("gone"), volume.ErrUnavailable.Errorf("no answer")
	for _, test := range []struct {
		err     error
		ignored bool
	}{
		{fmt.Errorf("the source: %w", gone), true},
		{errors.Join(gone, gone), true},
		{errors.Join(gone, silent), false},
		{errors.Join(silent, gone), false},
		{volume.ErrRefused.Errorf("%w", gone), false},
		{syscall.ENOENT, false},
	} {
		if ignored := volume.IgnoreNotFound(test.err) == nil; ignored != test.ignored {
			t.Errorf("%q: ignored = %t", test.err, ignored)
		}
	}
}
