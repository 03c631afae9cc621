package staging

import (
	"slices"

	"github.com/palisade-csi/palisade/internal/volume"
)

// Layer is one level of a staged volume.
type Layer interface {
	// Up builds the layer on those below it.
	Up() error
	// Down removes whatever there is of the layer. After a failure or a crash, that may be a part of it, or nothing.
	// Force is for a mapping that is broken, and removes the layer even from under its users.
	Down(force bool) error
	// Health says what is wrong with a layer that is up. It does not ask Ceph.
	Health() volume.Health
}

// Stack is a list of layers, the lowest first.
type Stack []Layer

// Up builds the layers from the bottom, and stops at the first that fails.
func (s Stack) Up() error {
	for _, layer := range s {
		if err := layer.Up(); err != nil {
			return err
		}
	}
	return nil
}

// Down removes the layers from the top, and stops at the first that fails.
func (s Stack) Down(force bool) error {
	for _, layer := range slices.Backward(s) {
		if err := layer.Down(force); err != nil {
			return err
		}
	}
	return nil
}

// Health checks the layers from the bottom. It stops at one that is inaccessible, as all above it fail because of that.
func (s Stack) Health() (health volume.Health) {
	inaccessible := func(c volume.Condition) bool { return c.Severity == volume.Inaccessible }
	for _, layer := range s {
		health.Merge(layer.Health())
		if slices.ContainsFunc(health, inaccessible) {
			break
		}
	}
	return health
}
