package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/provision"
	"github.com/palisade-csi/palisade/internal/store"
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
	record  *fence.Record
	problem error
	// hasPV is set if Kubernetes was asked, and has a PV for the volume.
	hasPV bool
}

func (e entry) deleted() bool { return e.record != nil && e.record.Phase != fence.Ready }

func (e entry) open(s *ceph.Session) (*store.Volume, error) { return store.OpenID(s, e.at) }

// read returns the volume of a handle, in any phase. ErrNotFound means that there is none.
func read(s *ceph.Session, handle string) (entry, error) {
	e := entry{Names: Names{ID: handle}}
	v, err := store.Locate(s, handle)
	if errors.Is(err, ceph.ErrUnknownCluster) {
		e.problem = fmt.Errorf("volume %s cannot be reached: %w", handle, err)
		return e, nil
	}
	if err != nil {
		return e, err
	}
	record, err := v.Load()
	if errors.Is(err, fence.ErrUnreadable) {
		e.at, e.Pool, e.problem = v.ID, v.Pool.Name, err
		e.Image, err = v.Pool.ImageName(v.ID.Image)
		return e, err
	}
	if err != nil {
		return e, err
	}
	return entryOf(handle, v, record), nil
}

func entryOf(handle string, v *store.Volume, record *fence.Record) entry {
	claim := record.Spec.Claim
	e := entry{Names: Names{ID: handle, Pool: v.Pool.Name, Image: record.Spec.Image, PV: cmp.Or(claim.PV, record.Spec.Name)}, at: v.ID, record: record}
	if claim.Name != "" {
		e.Claim = claim.Namespace + "/" + claim.Name
	}
	return e
}

// everyVolume also returns those that the driver's listing leaves out: the deleted, and those of unknown clusters.
func everyVolume(s *ceph.Session) (entries []entry, err error) {
	seen := map[string]bool{}
	if _, err := provision.EachVolume(s, provision.Page{}, func(listed provision.Entry) error {
		if listed.Err == nil {
			seen[listed.Handle], seen[listed.Volume.ID.String()] = true, true
			entries = append(entries, entryOf(listed.Handle, listed.Volume, listed.Record))
		}
		return nil
	}); err != nil {
		return nil, err
	}
	listed, listedErr := store.Volumes.List(s, "", "", 0)
	work, workErr := store.Work.List(s, "", "", 0)
	for _, handle := range append(keys(listed), keys(work)...) {
		if seen[handle] {
			continue
		}
		switch e, err := read(s, handle); {
		case err == nil:
			seen[handle], seen[e.at.String()] = true, true
			entries = append(entries, e)
		case !errors.Is(err, volume.ErrNotFound):
			return nil, err
		}
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(a.String(), b.String()) })
	return entries, errors.Join(listedErr, workErr)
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
	matches := slices.DeleteFunc(entries, func(e entry) bool { return !e.has(name) })
	if wanted := slices.DeleteFunc(slices.Clone(matches), func(e entry) bool { return e.deleted() != wantDeleted }); len(wanted) > 0 {
		matches = wanted
	}
	if len(matches) == 0 {
		if matches, err = ask(ctx, a, func(s *ceph.Session) ([]entry, error) { return unlisted(s, name) }); err != nil {
			return entry{}, err
		}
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
	for _, cluster := range clusters {
		link, err := s.Link(cluster.ID)
		if err != nil {
			return nil, err
		}
		pools, err := link.Pools()
		if err != nil {
			return nil, err
		}
		for _, pool := range pools {
			if pool.Erasure || !slices.Contains(pool.Applications, "rbd") || qualified && pool.Name != onlyPool {
				continue
			}
			switch e, err := readImage(s, link, pool.Name, image); {
			case err == nil:
				found = append(found, e)
			case !errors.Is(err, volume.ErrNotFound) && !errors.Is(err, volume.ErrDenied):
				return nil, err
			}
		}
	}
	return found, nil
}

func readImage(s *ceph.Session, link *ceph.Link, poolName, image string) (entry, error) {
	pool, err := link.PoolNamed("pool", poolName, link.Cluster().Namespace)
	if err != nil {
		return entry{}, err
	}
	imageID, err := pool.ImageID(image)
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
