package admin

import (
	"errors"
	"path"
	"regexp"
	"slices"

	cephfsbackend "github.com/palisade-csi/palisade/internal/backend/cephfs"
	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Folder is where a CephFS volume is in its filesystem.
type Folder struct {
	// Path is empty until the subvolume exists.
	Path     string `json:"path,omitempty"`
	DataPool string `json:"dataPool,omitempty"`
	// View is set for a volume that shows a snapshot, and has no data of its own.
	View bool `json:"view,omitempty"`
}

func folderOf(spec volume.Spec) *Folder {
	if !spec.OnCephFS() {
		return nil
	}
	return &Folder{
		Path:     path.Join(spec.Subvolume.Path, spec.Subvolume.SnapshotPath),
		DataPool: spec.DataPool(), View: spec.IsView(),
	}
}

// identityOf drops from an id which key reaches the volume, as one subvolume can be listed under both kinds of id.
func identityOf(id volume.ID) volume.ID {
	if id.OnCephFS() {
		id.Backing = volume.CephFS
	}
	return id
}

var (
	tokenAtEnd = regexp.MustCompile(`.-([0-9a-f]{12})$`)
	uuidAtEnd  = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)
)

// tokenIn returns the token in the name of one of Palisade's subvolumes, or "". Ceph-csi's names end in a UUID.
func tokenIn(subvolume string) string {
	match := tokenAtEnd.FindStringSubmatch(subvolume)
	if match == nil || uuidAtEnd.MatchString(subvolume) {
		return ""
	}
	return match[1]
}

// recordPools opens the place for records in each filesystem of a cluster, by the filesystem's name.
// A key that is only for block volumes sees none.
func recordPools(s *ceph.Session, cluster string) (map[string]*ceph.Pool, error) {
	link, err := s.LinkFor(volume.CephFS, cluster)
	if err != nil {
		return nil, err
	}
	filesystems, err := cephfs.List(link)
	if volume.KeyRefused(err) {
		return nil, nil
	}
	pools := map[string]*ceph.Pool{}
	for _, fs := range filesystems {
		if pools[fs.Name], err = fs.RecordPool(); err != nil {
			return nil, err
		}
	}
	return pools, err
}

// unlistedSubvolumes finds a volume that no table lists by the token in its subvolume's name.
func unlistedSubvolumes(s *ceph.Session, cluster, name string) (found []entry, _ error) {
	token := tokenIn(name)
	if token == "" {
		return nil, nil
	}
	pools, err := recordPools(s, cluster)
	for _, pool := range pools {
		e, err := read(s, volume.ID{Place: pool.Place, Image: token}.String())
		if volume.IgnoreNotFound(err) != nil {
			return found, err
		}
		if err != nil || e.rec == nil || !e.has(name) {
			continue
		}
		if len(e.rec.Holders) > 0 { // only a holder shows which kind of id the PV has
			e.ID = e.rec.Holders[0].Handle
		}
		found = append(found, e)
	}
	return found, err
}

// subvolumeKeepers returns the views that keep deleted snapshots, and the foreign snapshots that keep a deleted volume.
func subvolumeKeepers(v *state.Volume, e entry) (keepers []rbdbackend.Keeper, _ error) {
	for _, view := range e.rec.Views {
		if snapshot := e.rec.Snapshot(view.Token); snapshot == nil || snapshot.State != volume.SnapshotDeleted {
			continue
		}
		name := view.Volume.String()
		if _, rec, _ := state.Lookup(v.Session, view.Volume); rec != nil { // or else its id names it
			name = rec.Spec.ImagePath()
		}
		keepers = append(keepers, rbdbackend.Keeper{Kind: rbdbackend.Clone, Name: name})
	}
	if e.rec.Phase != record.Deleting || e.daemons.manager != nil {
		return keepers, nil
	}
	snapshots, err := cephfsbackend.Keepers(v, e.rec)
	for _, name := range snapshots {
		keepers = append(keepers, rbdbackend.Keeper{Kind: rbdbackend.ForeignSnapshot, Name: name})
	}
	return keepers, err
}

// withoutMDS is a volume whose MDS has just failed to answer, and is not waited for again.
type withoutMDS struct {
	*state.Volume
	cause error
}

func (v withoutMDS) Users() ([]entity.User, error) {
	return nil, volume.ErrUnavailable.Errorf("%s", v.cause)
}

// examineSubvolume gives the health that a controller would, as far as the daemons answer.
func examineSubvolume(fencer *fencing.Fencer, v *state.Volume, answers *daemons) (volume.Health, error) {
	var examined fencing.Examinable = v
	if answers.mds != nil {
		examined = withoutMDS{v, answers.mds}
	}
	health, err := fencer.Examine(examined)
	if volume.KeyRefused(answers.mds) { // the MDS is up, and only this command may not ask it
		health = filter(health, func(c volume.Condition) bool { return c.Reason != volume.MDSUnavailable })
	}
	if err == nil && answers.manager == nil {
		health.Merge(cephfsbackend.Examine(v))
	}
	return health, err
}

// mayMeasure reports whether the manager can be asked what a subvolume uses. It would wait for a mount that has
// died, and serve no other volume meanwhile.
func mayMeasure(v Volume, e entry) bool {
	if e.daemons == nil || e.rec.Spec.Subvolume.Group == "" {
		return false
	}
	answers := e.daemons.manager == nil && !errors.Is(e.daemons.mds, volume.ErrUnavailable)
	inDoubt := slices.ContainsFunc(v.Holders, func(h Holder) bool {
		return h.Client != "" && (!h.Alive || h.State == record.Revoking)
	})
	stale := slices.ContainsFunc(e.daemons.sessions, func(s cephfs.Session) bool {
		return !s.Open && isWithin(s.Root, e.rec.Spec.Subvolume.Path)
	})
	return answers && !inDoubt && !stale && !v.hasCondition(volume.HolderSilent)
}

// usedBySubvolume returns the size of a subvolume's files.
func usedBySubvolume(v *state.Volume) (int64, error) {
	rec, err := v.Load()
	if err != nil || rec.Spec.IsView() {
		return 0, err
	}
	subvolume, err := cephfsbackend.SubvolumeOf(v, rec.Spec)
	if err != nil {
		return 0, err
	}
	info, err := subvolume.Info()
	return info.Used, err
}
