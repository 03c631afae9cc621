package state

import (
	"errors"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// InheritedToken is the token of the one snapshot in the record of a ceph-csi snapshot's image.
const InheritedToken = "0"

// Inherited is an image that is reached by a handle which Palisade did not issue: ceph-csi's, or a static PV's.
// It need not have a record yet.
type Inherited struct {
	*Volume
	Handle string
	// Entry is nil for a static PV.
	Entry *cephcsi.Entry
}

// Locate is Open for a caller that must not make a record.
func Locate(s *ceph.Session, handle string) (*Volume, error) {
	if id, err := volume.ParseID(handle); err == nil {
		return OpenID(s, id)
	}
	found, err := Find(s, handle, nil)
	if err != nil {
		return nil, err
	}
	return found.Volume, nil
}

func openInherited(s *ceph.Session, handle string) (*Volume, error) {
	found, err := Find(s, handle, nil)
	if err != nil {
		return nil, err
	}
	return found.Volume, found.Enrol(func() error { return Volumes.Put(s, handle, Listed{}) })
}

// Find resolves a handle that is not Palisade's, and changes nothing.
// Without its PV's attributes, a static handle is known only if it has been bound.
func Find(s *ceph.Session, handle string, attributes cephcsi.Attributes) (*Inherited, error) {
	if static, is, err := attributes.Static(handle); err != nil {
		return nil, err
	} else if is {
		return findStatic(s, static)
	}
	if parsed, ok := cephcsi.ParseHandle(handle); ok {
		entry, err := cephcsi.Volumes.Read(s, parsed)
		if err != nil {
			return nil, err
		}
		return ImageOf(s, entry)
	}
	return findBound(s, handle)
}

// ImageOf returns the image of a journal entry.
func ImageOf(s *ceph.Session, entry *cephcsi.Entry) (*Inherited, error) {
	// The name comes first, as for ceph-csi: an image that was restored from a backup has another id.
	imageID, err := rbd.In(entry.Pool).ImageID(entry.Image)
	if err != nil {
		return nil, err
	}
	if imageID == "" {
		imageID = entry.ImageID
	}
	if imageID == "" {
		return nil, volume.ErrNotFound.Errorf("%s does not exist: there is no image %s/%s", entry.Handle, entry.Pool.Name, entry.Image)
	}
	return inherit(At(s, entry.Pool, imageID), entry.Handle.String(), entry), nil
}

func inherit(v *Volume, handle string, entry *cephcsi.Entry) *Inherited {
	v.handle = handle
	return &Inherited{Volume: v, Handle: handle, Entry: entry}
}

// Check refuses an image that Palisade cannot take on, and returns its name otherwise.
func (v *Inherited) Check() (string, error) {
	name, err := v.Image().Name()
	if err != nil {
		return "", err
	}
	if name == "" {
		return "", volume.ErrNotFound.Errorf("%s does not exist: its image was removed from pool %s, or is in the trash", v.Handle, v.Pool.Name)
	}
	traits, err := v.Image().Traits()
	switch image := "image " + v.Pool.Name + "/" + name; {
	case err != nil:
		return "", err
	case cephcsi.MarksEncrypted(traits.Metadata), v.Entry != nil && v.Entry.Encrypted:
		return "", cephcsi.Encrypted(image)
	case traits.Mirrored:
		return "", volume.ErrRefused.Errorf("%s is mirrored, and Palisade neither promotes nor demotes: leave it with ceph-csi, or disable its mirroring", image)
	case v.Entry != nil && v.Entry.Grouped:
		return "", volume.ErrRefused.Errorf("%s is in one of ceph-csi's volume groups: leave it with ceph-csi, or delete the group", image)
	}
	return name, volume.CheckWord("the name of the image", name)
}

// Enrol makes the image's record if it has none. It calls list, if set, before that.
func (v *Inherited) Enrol(list func() error) error {
	// Load refuses the volume of another state pool before the caller lists it in this one.
	switch _, err := v.Load(); {
	case errors.Is(err, record.ErrUnreadable):
		return nil
	case !errors.Is(err, volume.ErrNotFound):
		return err
	}
	name, err := v.Check()
	if err != nil {
		return err
	}
	image, err := v.Image().Info()
	if err != nil {
		return err
	}
	rec := record.New(volume.Spec{
		Pool: v.Pool.Name, Image: name, Size: image.Size,
		Layout: volume.Layout{Features: image.Features}, Topology: volume.Everywhere(), Node: volume.DefaultNodeOptions(),
	}, volume.Used, volume.NewToken())
	if v.Entry != nil && v.Entry.Source == "" {
		rec.Spec.Claim.PV = v.Entry.Name
	}
	if image.Parent != nil {
		rec.Parent = &volume.SnapshotID{Volume: image.Parent.Image, Token: InheritedToken}
	} else if hasData, err := v.Image().HasData(); err != nil {
		return err
	} else if !hasData {
		rec.Content = volume.Blank
	}
	if list != nil {
		if err := list(); err != nil {
			return err
		}
	}
	return volume.IgnoreConflict(v.Save(rec))
}

// LocateSnapshot reads a snapshot id, Palisade's or ceph-csi's. ErrNotFound means that there is no such snapshot.
func LocateSnapshot(s *ceph.Session, text string) (volume.SnapshotID, error) {
	handle, inherited := cephcsi.ParseHandle(text)
	if !inherited {
		return volume.ParseSnapshotID(text)
	}
	entry, err := cephcsi.Snapshots.Read(s, handle)
	if err != nil {
		return volume.SnapshotID{}, err
	}
	return EnrolSnapshot(s, entry)
}

// EnrolSnapshot gives the image of a ceph-csi snapshot a record, as a volume that has this one snapshot.
func EnrolSnapshot(s *ceph.Session, entry *cephcsi.Entry) (volume.SnapshotID, error) {
	if entry.Source == "" {
		return volume.SnapshotID{}, volume.ErrNotFound.Errorf("snapshot %s does not exist", entry.Handle)
	}
	v, err := ImageOf(s, entry)
	if err == nil {
		err = v.Enrol(nil)
	}
	if err != nil {
		return volume.SnapshotID{}, err
	}
	for err = volume.ErrConflict; errors.Is(err, volume.ErrConflict); {
		err = v.noteSnapshot()
	}
	return volume.SnapshotID{Volume: v.ID, Token: InheritedToken}, err
}

func (v *Inherited) noteSnapshot() error {
	rec, err := v.Load()
	if err != nil || rec.Phase != record.Ready || rec.Snapshot(InheritedToken) != nil {
		return err
	}
	taken, err := v.Image().Snapshots().Get(v.Entry.Image)
	if errors.Is(err, volume.ErrNotFound) {
		return nil // ceph-csi never finished it
	}
	if err != nil {
		return err
	}
	if err := Snapshots.Put(v.Session, v.Handle, Listed{}); err != nil {
		return err
	}
	rec.Snapshots = append(rec.Snapshots, volume.Snapshot{
		Token: InheritedToken, Name: v.Entry.Name, RBDName: taken.Name, Source: v.Entry.SourceHandle(),
		State: volume.SnapshotReady, Size: taken.Size, Created: taken.Created, Content: volume.Used,
	})
	return v.Save(rec)
}

// Disown unlists a handle that nobody holds the volume through. The record stays, as its epoch must never fall.
func (v *Inherited) Disown() error {
	rec, err := v.Load()
	switch {
	case errors.Is(err, volume.ErrNotFound):
	case err != nil || holdsThrough(rec, v.Handle):
		return err
	case len(rec.Holders) == 0:
		// Or the next driver's kernel client on that host would pass for one of ours, and be fenced.
		rec.Intents = nil
		if err := volume.IgnoreConflict(v.Save(rec)); err != nil {
			return err
		}
		if err := volume.IgnoreConflict(v.letGo()); err != nil {
			return err
		}
	}
	return Volumes.Remove(v.Session, v.Handle)
}

// letGo frees an image that Palisade did not create, and has no more to do with, for another installation.
func (v *Inherited) letGo() error {
	rec, err := v.Load()
	if err != nil {
		return err
	}
	idle := len(rec.Holders) == 0 && len(rec.Snapshots) == 0 && rec.Settled() && rec.Phase == record.Ready
	if !idle || !rec.Spec.Inherited() {
		return nil
	}
	return v.unmark(rec)
}

func holdsThrough(rec *record.Record, handle string) bool {
	return slices.ContainsFunc(rec.Holders, func(h record.Holder) bool { return h.Handle == handle })
}
