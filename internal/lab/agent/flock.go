package agent

import (
	"context"
	"errors"
	"os"
	"syscall"
)

// Flock is flock(2), with an operation such as syscall.LOCK_EX.
func (f *File) Flock(ctx context.Context, operation int) error {
	_, err := f.call(ctx, &Request{Op: "flock", Flags: operation})
	return err
}

func flock(file *os.File, operation int) error {
	for {
		if err := syscall.Flock(int(file.Fd()), operation); !errors.Is(err, syscall.EINTR) {
			return err
		}
	}
}
