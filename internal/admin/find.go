package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// find returns the one volume of that name. If a live and a deleted volume share it, wantDeleted chooses.
func (a *Admin) find(ctx context.Context, name string, wantDeleted bool) (entry, error) {
	// An id needs no listing, so it works while another pool is down.
	direct, err := ask(ctx, a, func(s *ceph.Session) (entry, error) { return read(s, name) })
	if err == nil && direct.Image != name {
		found := []entry{direct}
		a.useKubernetesNames(ctx, found)
		return found[0], nil
	}
	hadAPI := a.Kube != nil
	entries, err := a.volumes(ctx)
	if err != nil {
		return entry{}, err
	}
	matches := volumesNamed(entries, name, a.meaningOf(ctx, name, hadAPI && a.Kube == nil), wantDeleted)
	if len(matches) == 0 {
		matches, err = ask(ctx, a, func(s *ceph.Session) ([]entry, error) { return unlisted(s, name) })
		if err != nil {
			return entry{}, err
		}
	}
	if len(matches) == 0 {
		return entry{}, noSuchVolume(name, entries)
	}
	return onlyVolume(name, matches)
}

// findReadable is find for a command that needs the volume's record.
func (a *Admin) findReadable(ctx context.Context, name string, wantDeleted bool) (entry, error) {
	e, err := a.find(ctx, name, wantDeleted)
	return e, cmp.Or(err, e.problem)
}

func volumesNamed(entries []entry, name string, meant meaning, wantDeleted bool) []entry {
	matches := filter(entries, func(e entry) bool { return e.isCalled(name) || meant.fits(e) })
	if wanted := filter(matches, func(e entry) bool { return e.deleted() == wantDeleted }); len(wanted) > 0 {
		return wanted
	}
	return matches
}

// noSuchVolume is ErrNotFound, unless the name could be that of a volume which cannot be read.
func noSuchVolume(name string, entries []entry) error {
	i := slices.IndexFunc(entries, func(e entry) bool { return e.rec == nil && e.Image == "" })
	if i >= 0 && !errors.Is(entries[i].problem, ceph.ErrUnknownCluster) {
		return fmt.Errorf("no volume that can be read is called %.128q, and %w", name, entries[i].problem)
	}
	return volume.ErrNotFound.Errorf("no volume is called %.128q: name one by its claim, pod, PV, image, "+
		`subvolume or id, as "palisade status" lists them`, name)
}

// onlyVolume refuses a name that fits more than one image.
func onlyVolume(name string, matches []entry) (entry, error) {
	var ids []string
	for i, match := range matches {
		if !slices.ContainsFunc(matches[:i], match.sameImage) {
			ids = append(ids, fmt.Sprintf("%s (%s)", match.ID, cmp.Or(match.Claim, match.String())))
		}
	}
	if len(ids) > 1 {
		return entry{}, volume.ErrInvalid.Errorf("%q fits %d volumes, so name one by its id or claim: %s",
			name, len(ids), strings.Join(ids, ", "))
	}
	return matches[0], nil
}

// unlisted looks through the pools for an image or subvolume of that name which has a record.
// The driver's refusals can name a volume that is in no listing, such as one whose creation was cut short.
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
		if err == nil {
			subvolumes, err := unlistedSubvolumes(s, cluster.ID, name)
			found, errs = append(found, subvolumes...), append(errs, err)
		}
		for _, pool := range pools {
			if qualified && pool.Name != onlyPool {
				continue
			}
			e, err := readImage(s, pool, image)
			switch {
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
