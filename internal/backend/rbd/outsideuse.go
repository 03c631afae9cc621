package rbd

import (
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// catchUp brings the record of an inherited image up to date, as another driver may have had the image since.
// While one of our nodes has it mapped there is no need, and the returned Info is empty.
func catchUp(v *state.Volume) (rec *record.Record, image rbd.Info, err error) {
	rec, err = fencing.Update(v, func(rec *record.Record) (err error) {
		if rec.Spec.Inherited() && !rec.Mapped() {
			image, err = noteOutsideUse(v, rec)
		}
		return err
	})
	return rec, image, err
}

// noteOutsideUse copies the image's size, and whether it has data, into the record.
func noteOutsideUse(v *state.Volume, rec *record.Record) (rbd.Info, error) {
	image, err := v.Image().Info()
	hasData := rec.Content == volume.Used
	if err == nil && !hasData {
		var ours int64
		if rec.Content == volume.Formatting {
			ours = rec.Spec.HeaderSize()
		}
		hasData, err = v.Image().HasDataAfter(ours)
	}
	if err == nil {
		rec.NoteOutsideUse(image.Size, hasData)
	}
	return image, err
}
