package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Names are all that a volume can be called.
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

func (n Names) has(name string) bool {
	return name != "" && slices.Contains([]string{n.ID, n.String(), n.Image, n.PV, n.Claim}, name)
}

// entry is a volume as it was when it was listed.
type entry struct {
	Names
	at volume.ID
	// record is nil where problem says why it cannot be read.
	rec     *record.Record
	problem error
	// hasPV is set if Kubernetes was asked, and has a PV for the volume.
	hasPV bool
}

func (e entry) deleted() bool { return e.rec != nil && e.rec.Phase != record.Ready }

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
		e.at, e.Pool = v.ID, v.Pool.Name
		rec, err := v.Load()
		switch {
		case err == nil:
			e = entryOf(handle, v, rec)
		case errors.Is(err, record.ErrUnreadable), errors.Is(err, state.ErrOtherStatePool):
			e.problem = err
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
	claim := rec.Spec.Claim
	e := entry{Names: Names{ID: handle, Pool: v.Pool.Name, Image: rec.Spec.Image, PV: cmp.Or(claim.PV, rec.Spec.Name)}, at: v.ID, rec: rec}
	if claim.Name != "" {
		e.Claim = claim.Namespace + "/" + claim.Name
	}
	return e
}

// everyVolume also returns those that the driver's listing leaves out: the deleted, those of unknown clusters, and
// those that it has lately refused for their state pool.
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
		if i >= len(listed) && seen[handle] {
			continue
		}
		switch e, err := readIn(survey, s, handle); {
		case err == nil:
			seen[handle], seen[e.at.String()] = true, true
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
		a.nameAsKubernetes(ctx, entries)
	}
	return entries, err
}

// find returns the one volume of that name. Where both live and deleted ones have it, wantDeleted picks.
func (a *Admin) find(ctx context.Context, name string, wantDeleted bool) (entry, error) {
	// An id needs no listing, so it works while another pool is down.
	direct, err := ask(ctx, a, func(s *ceph.Session) (entry, error) { return read(s, name) })
	if err == nil && direct.Image != name {
		found := []entry{direct}
		a.nameAsKubernetes(ctx, found)
		return found[0], nil
	}
	entries, err := a.volumes(ctx)
	if err != nil {
		return entry{}, err
	}
	unnamed := slices.IndexFunc(entries, func(e entry) bool { return e.rec == nil && e.Image == "" })
	matches := slices.DeleteFunc(slices.Clone(entries), func(e entry) bool { return !e.has(name) })
	if wanted := slices.DeleteFunc(slices.Clone(matches), func(e entry) bool { return e.deleted() != wantDeleted }); len(wanted) > 0 {
		matches = wanted
	}
	if len(matches) == 0 {
		if matches, err = ask(ctx, a, func(s *ceph.Session) ([]entry, error) { return unlisted(s, name) }); err != nil {
			return entry{}, err
		}
	}
	if len(matches) == 0 && unnamed >= 0 && !errors.Is(entries[unnamed].problem, ceph.ErrUnknownCluster) {
		return entry{}, fmt.Errorf("no volume that can be read is called %.128q, and %w", name, entries[unnamed].problem)
	}
	if len(matches) == 0 {
		return entry{}, volume.ErrNotFound.Errorf(`no volume is called %.128q: name one by its PV, namespace/claim, image or id, as "palisade status" lists them`, name)
	}
	var ids []string
	for i, match := range matches {
		// Two handles of one image are one volume.
		if !slices.ContainsFunc(matches[:i], func(e entry) bool { return e.at == match.at }) {
			ids = append(ids, fmt.Sprintf("%s (%s)", match.ID, match))
		}
	}
	if len(ids) > 1 {
		return entry{}, volume.ErrInvalid.Errorf("%q fits %d volumes, so name one by its id: %s", name, len(ids), strings.Join(ids, ", "))
	}
	return matches[0], nil
}

// unlisted looks through the pools for an image of that name which has a record.
// A refusal can name one that no listing has, such as a volume whose creation was cut short.
func unlisted(s *ceph.Session, name string) (found []entry, _ error) {
	onlyPool, image, qualified := strings.Cut(name, "/")
	if !qualified {
		image = name
	}
	clusters, err := s.Client().Clusters()
	if err != nil || !volume.IsWord(image) {
		return nil, err
	}
	var errs []error
	for _, cluster := range clusters {
		link, err := s.Link(cluster.ID)
		var pools []*ceph.Pool
		if err == nil {
			pools, err = state.RBDPools(link)
		}
		errs = append(errs, err)
		for _, pool := range pools {
			if qualified && pool.Name != onlyPool {
				continue
			}
			switch e, err := readImage(s, pool, image); {
			case err == nil:
				found = append(found, e)
			case !errors.Is(err, volume.ErrNotFound) && !volume.KeyRefused(err):
				errs = append(errs, err)
			}
		}
	}
	if len(found) > 0 {
		return found, nil
	}
	return nil, errors.Join(errs...)
}

func readImage(s *ceph.Session, pool *ceph.Pool, image string) (entry, error) {
	imageID, err := rbd.In(pool).ImageID(image)
	if err != nil || imageID == "" {
		return entry{}, cmp.Or[error](err, volume.ErrNotFound)
	}
	return read(s, volume.ID{Place: pool.Place, Image: imageID}.String())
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
