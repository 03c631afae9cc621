// Package volume holds the vocabulary that every layer shares: ids, class
// parameters, access modes, topology and the kinds of error.
package volume

import (
	"errors"
	"fmt"
	"slices"
)

// Kind says what a caller can do about an error. Test for it with errors.Is.
type Kind string

// The kinds of error. Package driver maps each to a gRPC code.
const (
	ErrInvalid     Kind = "invalid argument"
	ErrNotFound    Kind = "not found"
	ErrExists      Kind = "already exists"
	ErrRefused     Kind = "refused"
	ErrExhausted   Kind = "exhausted"
	ErrOutOfRange  Kind = "out of range"
	ErrDenied      Kind = "permission denied"
	ErrBusy        Kind = "busy"
	ErrUnavailable Kind = "unavailable"
	// ErrUnauthenticated is for a key that cannot log in. ErrDenied is for one that can, and lacks a cap.
	ErrUnauthenticated Kind = "unauthenticated"
	// ErrConflict reports a lost compare-and-swap: read the value again.
	ErrConflict Kind = "the record changed meanwhile"
)

func (k Kind) Error() string { return string(k) }

// Errorf returns an error of this kind. It hides the kind of any error that it wraps, so each error has one.
func (k Kind) Errorf(format string, args ...any) error {
	return &kindError{kind: k, err: fmt.Errorf(format, args...)}
}

// KindOf returns the kind of err, or "" if it has none.
func KindOf(err error) Kind {
	if outer, ok := errors.AsType[*kindError](err); ok {
		return outer.kind
	}
	kind, _ := errors.AsType[Kind](err)
	return kind
}

type kindError struct {
	kind Kind
	err  error
}

func (e *kindError) Error() string { return e.err.Error() }

// Is stands in for Unwrap, which would let errors.Is find the kinds of the wrapped errors too.
func (e *kindError) Is(target error) bool {
	if kind, isKind := target.(Kind); isKind {
		return kind == e.kind
	}
	return errors.Is(e.err, target)
}

// As finds the types of the wrapped errors.
func (e *kindError) As(target any) bool { return errors.As(e.err, target) }

// IgnoreNotFound drops an error that says no more than ErrNotFound. Of joined errors, each must say that.
func IgnoreNotFound(err error) error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		if slices.ContainsFunc(joined.Unwrap(), func(each error) bool { return IgnoreNotFound(each) != nil }) {
			return err
		}
	}
	if KindOf(err) == ErrNotFound {
		return nil
	}
	return err
}

// IgnoreConflict drops the error of a compare-and-swap that may lose, because the winner's value serves as well.
func IgnoreConflict(err error) error {
	if KindOf(err) == ErrConflict {
		return nil
	}
	return err
}

// KeyRefused reports whether Ceph refused a key, at login or later.
func KeyRefused(err error) bool {
	return errors.Is(err, ErrUnauthenticated) || errors.Is(err, ErrDenied)
}

// Missing reports a required field that was left empty.
func Missing(field string) error { return ErrInvalid.Errorf("%s is required", field) }
