//go:build !failpoints

// Package failpoint lets tests kill or pause the driver between two steps.
// It does nothing unless the driver is built with the tag "failpoints".
package failpoint

// Reach marks the named point between two steps.
func Reach(string) {}

// Without reports whether a test has taken out the named safeguard: never, in this build.
func Without(string) bool { return false }
