package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Names are all that a volume can be called. On CephFS, Pool is the filesystem and Image the subvolume.
type Names struct {
	ID    string `json:"id"`
	Pool  string `json:"pool"`
	Image string `json:"image"`
	PV    string `json:"pv,omitempty"`
	// Claim is namespace/name.
	Claim string `json:"claim,omitempty"`
}

func (n Names) String() string {
	if n.Image == "" {
		return n.ID
	}
	return n.Pool + "/" + n.Image
}

// title names the volume in a message.
func (n Names) title() string {
	if n.Claim == "" {
		return n.String()
	}
	return fmt.Sprintf("%s (claim %s)", n, n.Claim)
}

// argument names the volume in a command that is printed for the operator.
func (n Names) argument() string { return record.Argument(n.Image) }

func (n Names) has(name string) bool {
	return name != "" && slices.Contains([]string{n.ID, n.String(), n.Image, n.PV, n.Claim}, name)
}

// entry is a volume as it was when it was listed.
type entry struct {
	Names
	at volume.ID
	// rec is nil if the record cannot be read, and then problem says why.
	rec     *record.Record
	problem error
	// hasPV is set if Kubernetes was asked, and has a PV for the volume.
	hasPV bool
	// stageSecret is that PV's node-stage Secret, if it has one.
	stageSecret corev1.SecretReference
	// recordPool is the present name of the pool that has the record.
	recordPool string
	// daemons is set by askDaemons, for a CephFS volume that has a record.
	daemons *daemons
}

func (e entry) deleted() bool {
	return e.rec != nil && e.rec.Phase != record.Ready && e.rec.Phase != record.Creating
}

// isCalled also knows a subvolume whose record cannot be read, by the token in its name.
func (e entry) isCalled(name string) bool {
	return e.has(name) || e.rec == nil && e.at.OnCephFS() && tokenIn(name) == e.at.Image
}

func (e entry) heldBy(node string) bool { return e.rec != nil && e.rec.Epochs(node, "") != nil }

// sameImage reports whether two entries are one volume, which may be listed under several handles.
func (e entry) sameImage(other entry) bool { return identityOf(e.at) == identityOf(other.at) }

func (e entry) open(s *ceph.Session) (*state.Volume, error) { return state.Open(s, e.at) }

// read returns the volume of a handle, in any phase. ErrNotFound means that there is none.
func read(s *ceph.Session, handle string) (entry, error) {
	return readIn(catalog.NewSurvey(s), s, handle)
}

func readIn(survey *catalog.Survey, s *ceph.Session, handle string) (entry, error) {
	e := entry{Names: Names{ID: handle}}
	problem, err := survey.Try(handle, func() error {
		v, err := catalog.Locate(s, handle)
		if err != nil {
			return err
		}
		if e.at = v.ID; !v.ID.OnCephFS() {
			e.Pool = v.Pool.Name
		}
		rec, err := v.Load()
		switch {
		case err == nil:
			e = entryOf(handle, v, rec)
		case errors.Is(err, record.ErrUnreadable), errors.Is(err, state.ErrOtherStatePool):
			if e.problem = err; v.ID.OnCephFS() { // only the record has a subvolume's name
				return nil
			}
			e.Image, err = v.Image().Name()
		}
		return err
	})
	if problem != nil {
		e.problem = fmt.Errorf("volume %s cannot be reached: %w", handle, problem)
	}
	return e, err
}

func entryOf(handle string, v *state.Volume, rec *record.Record) entry {
	pvc := rec.Spec.Claim
	names := Names{ID: handle, Pool: v.Pool.Name, Image: rec.Spec.Image, PV: cmp.Or(pvc.PV, rec.Spec.Name)}
	if pvc.Name != "" {
		names.Claim = pvc.Namespace + "/" + pvc.Name
	}
	if v.ID.OnCephFS() {
		names.Pool = rec.Spec.Pool
	}
	return entry{Names: names, at: v.ID, rec: rec, recordPool: v.Pool.Name}
}

// everyVolume returns more than the driver's listing does: also deleted volumes, those of unknown clusters, and
// those that the driver has lately refused because they belong to another state pool.
func everyVolume(s *ceph.Session) (entries []entry, _ error) {
	listed, listedErr := state.Volumes.List(s, "", "", 0)
	work, workErr := state.Work.List(s, "", "", 0)
	refusals, refusalsErr := state.Refusals.List(s, "", "", 0)
	if err := errors.Join(listedErr, workErr, refusalsErr); err != nil {
		return nil, err
	}
	refusals = slices.DeleteFunc(refusals, func(row state.Row[state.Refusal]) bool {
		return time.Since(row.Value.Time) > state.RefusalLifetime
	})
	survey, seen := catalog.NewSurvey(s), map[string]bool{}
	for i, handle := range slices.Concat(keys(listed), keys(work), keys(refusals)) {
		id, _ := volume.ParseID(handle)
		if i >= len(listed) && (seen[handle] || id.OnCephFS() && seen[identityOf(id).String()]) {
			continue
		}
		e, err := readIn(survey, s, handle)
		switch {
		case err == nil:
			seen[handle], seen[identityOf(e.at).String()] = true, true
			entries = append(entries, e)
		case !errors.Is(err, volume.ErrNotFound):
			return nil, err
		}
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(a.String(), b.String()) })
	return entries, nil
}

// volumes returns every volume, under the names that Kubernetes has for it now.
func (a *Admin) volumes(ctx context.Context) ([]entry, error) {
	entries, err := ask(ctx, a, everyVolume)
	if err == nil {
		a.useKubernetesNames(ctx, entries)
	}
	return entries, err
}

// VolumeNames returns what the live or the deleted volumes can be called, for shell completion.
func (a *Admin) VolumeNames(ctx context.Context, deleted bool) (names []string, err error) {
	entries, err := a.volumes(ctx)
	for _, e := range entries {
		if e.deleted() == deleted {
			names = append(names, e.Image, e.PV, e.Claim)
		}
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" }), err
}
