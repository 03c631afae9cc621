package staging

import (
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/volume"
)

// formatLayer formats a volume whose record says that it has never been used, and marks it used.
type formatLayer struct{ *Volume }

func (l formatLayer) Up() error { return l.named(l.formatIfBlank()) }

func (l formatLayer) formatIfBlank() error {
	if unused, err := l.isUnused(l.Filesystem.StartsBlank); !unused {
		return err
	}
	if l.Access.ReadOnly {
		return volume.ErrRefused.Errorf(
			"it has no filesystem yet, and is published read-only: mount it for writing once")
	}
	return l.format()
}

func (l formatLayer) format() error {
	format, err := l.Filesystem.Formatter()
	if err != nil {
		return err
	}
	if err := l.advance(volume.Formatting); err != nil {
		return err
	}
	failpoint.Reach("stage.formatting")
	l.State.Step("formatting")
	if err := format(); err != nil {
		return err
	}
	failpoint.Reach("stage.formatted")
	err = l.advance(volume.Used)
	failpoint.Reach("stage.used")
	return err
}

// Down has nothing to undo: a format that was cut short stays "formatting", and the next staging repeats it.
func (formatLayer) Down(bool) error { return nil }

func (formatLayer) Health() volume.Health { return nil }

// isUnused reports whether the volume may be formatted. It is false after an error.
func (v *Volume) isUnused(startsBlank func() (bool, error)) (bool, error) {
	// Read only now: until this client was registered, another could change the record.
	rec, err := v.Ceph.Load()
	if err != nil {
		return false, err
	}
	v.record = rec
	if rec.Content != volume.Blank {
		return rec.Content == volume.Formatting, nil
	}
	blank, err := startsBlank()
	if err == nil && !blank { // somebody has filled the image by hand
		err = v.advance(volume.Used)
	}
	return blank && err == nil, err
}

func (v *Volume) advance(content volume.Content) error {
	address := v.Client.Address
	return v.Ceph.Regardless(func(records fencing.Volume) error { return fencing.Advance(records, address, content) })
}

// mountLayer is the filesystem at the staging path.
type mountLayer struct{ *Volume }

func (l mountLayer) Up() error {
	if err := l.Filesystem.Mount(l.record); err != nil {
		return l.named(err)
	}
	if l.Replay {
		failpoint.Reach("stage.replayed")
	} else {
		failpoint.Reach("stage.mounted")
	}
	return nil
}

func (l mountLayer) Down(force bool) error {
	if force {
		// The mapping goes first, or the unmount would wait for it to take the dirty data.
		if err := l.unmap(true); err != nil {
			return err
		}
		return l.Filesystem.Unmount(true)
	}
	l.State.Step("unmounting")
	if err := l.Filesystem.Unmount(false); err != nil {
		return err
	}
	failpoint.Reach("unstage.unmounted")
	return nil
}

func (l mountLayer) Health() volume.Health { return l.Filesystem.Health() }

// blockLayer is the device as pods get it, with no filesystem. A writable one counts as used from the start.
type blockLayer struct{ *Volume }

func (l blockLayer) Up() error {
	if !l.Access.ReadOnly {
		if err := l.advance(volume.Used); err != nil {
			return l.named(err)
		}
	}
	failpoint.Reach("stage.mounted")
	return nil
}

// Down unbinds before the unmap even with force: the device's number may pass to another volume afterwards.
func (l blockLayer) Down(force bool) error {
	l.State.Step("unmounting")
	if err := l.BlockDevice.Unbind(force); err != nil {
		return err
	}
	failpoint.Reach("unstage.unmounted")
	return nil
}

func (blockLayer) Health() volume.Health { return nil }

// limitLayer is the volume's I/O limits. It is on top, so that they slow neither a format nor an unmount.
type limitLayer struct{ *Volume }

func (l limitLayer) Up() error {
	if l.Replay {
		return nil
	}
	return l.named(l.Limits.Apply())
}

func (l limitLayer) Down(force bool) error {
	l.Limits.Lift(force)
	return nil
}

func (limitLayer) Health() volume.Health { return nil }
