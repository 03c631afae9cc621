package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

func checkFences(ctx context.Context, d *Doctor) error {
	if !d.hasState {
		return nil
	}
	ledger, err := d.Fences(ctx)
	if err != nil {
		return err
	}
	for _, f := range ledger.Fences {
		switch about := fmt.Sprintf("client %s, fenced from volume %s,", f.Client, f.Volume); {
		case f.Gone, f.noted.Due(time.Now()):
		case f.Blocklist == ListingMissing:
			d.Report(Failure, about+" is not on the blocklist and can write again", "a running controller puts it back within seconds: see its log")
		case f.Blocklist == ListingShort:
			d.Report(Warning, about+" is on the blocklist for less than a year", "keep a controller running, which puts it back when it ends")
		case errors.Is(f.problem, ceph.ErrUnknownCluster):
			d.Report(Warning, about+" is in cluster "+f.Cluster+", which is not in the cluster file", "")
		case f.problem != nil:
			d.Report(Failure, about+" cannot be checked: "+f.Problem, "")
		}
	}
	d.allWell("the blocklist agrees with the ledger's " + count(len(ledger.Fences), "fence"))
	return nil
}

func checkRecords(ctx context.Context, d *Doctor) error {
	if !d.hasState {
		return nil
	}
	entries, err := d.allVolumes(ctx)
	if err != nil {
		return err
	}
	for _, handle := range keys(d.listed) {
		if !slices.ContainsFunc(entries, func(e entry) bool { return e.ID == handle || e.at.String() == handle }) {
			d.Report(Warning, "volume "+handle+" is listed, but its record or its pool is gone",
				`if ceph-csi or a person deleted it, remove that key from palisade.volumes in the state pool: "rados rmomapkey"`)
		}
	}
	findings, err := forEach(ctx, d.Admin, entries, func(s *ceph.Session, e entry) ([]Finding, error) {
		findings, err := d.compare(s, e)
		if err != nil && !errors.Is(err, ceph.Blocklisted) {
			return append(findings, Finding{Level: Failure, Message: fmt.Sprintf("%s: %v", e, err)}), nil
		}
		return findings, err
	})
	for _, f := range slices.Concat(findings...) {
		d.Report(f.Level, f.Message, f.Fix)
	}
	if err == nil {
		d.allWell("Ceph agrees with the records of " + count(len(entries), "volume"))
	}
	return err
}

// compare holds a volume's record against its image.
func (d *Doctor) compare(s *ceph.Session, e entry) (findings []Finding, _ error) {
	examined, err := examine(s, e, d.seenNodes)
	if err != nil {
		return nil, err
	}
	for _, condition := range examined.Health {
		level := Failure
		if condition.Severity == volume.Degraded && condition.Reason != volume.ForeignClient {
			level = Warning
		}
		findings = append(findings, Finding{Level: level, Message: fmt.Sprintf("%s: %s", e, condition.Message), Fix: "palisade who " + e.ID})
	}
	for _, keeper := range examined.KeptFor {
		if fix := fixOf(keeper, e); fix != "" {
			findings = append(findings, Finding{Level: Warning, Message: fmt.Sprintf("%s: deleted data is kept for %s", e, keeper), Fix: fix})
		}
	}
	if e.rec == nil || examined.Phase == record.Purging || examined.suffers(volume.ImageMissing) {
		return findings, nil
	}
	v, err := e.open(s)
	if err != nil {
		return nil, err
	}
	finding, err := compareImage(v, e)
	if finding != nil {
		findings = append(findings, *finding)
	}
	if errors.Is(err, volume.ErrNotFound) { // purged meanwhile
		err = nil
	}
	return findings, err
}

// fixOf returns "" for a keeper that needs no mending.
func fixOf(keeper rbdbackend.Keeper, e entry) string {
	image := "--pool " + e.Pool + " --image-id " + e.at.Image
	if e.at.Namespace != "" {
		image += " --namespace " + e.at.Namespace
	}
	switch keeper.Kind {
	case rbdbackend.ForeignSnapshot:
		return fmt.Sprintf(`"palisade undelete %s" to use it, or "rbd snap rm %s --snap %s" to let it go`, e.ID, image, keeper.Name)
	case rbdbackend.ProtectedSnapshot:
		return fmt.Sprintf("rbd snap unprotect %s --snap %s", image, keeper.Name)
	case rbdbackend.FormerClone:
		return "restart the pods that have that clone read-only"
	default:
		return ""
	}
}

func compareImage(v *state.Volume, e entry) (*Finding, error) {
	name, nameErr := v.Image().Name()
	image, imageErr := v.Image().Info()
	rec, recordErr := v.Load()
	if err := errors.Join(nameErr, imageErr, recordErr); err != nil || rec.Stored() != e.rec.Stored() {
		return nil, err // a volume that is changing proves nothing
	}
	staged := slices.ContainsFunc(rec.Holders, func(h record.Holder) bool { return h.Client != nil })
	switch undelete := "palisade undelete " + e.ID; {
	case e.deleted() && rec.Trashed && name != "":
		return &Finding{Level: Warning, Message: fmt.Sprintf("%s was deleted, and its image is out of the trash as %s, so it is never purged", e, name), Fix: undelete}, nil
	case e.deleted():
	case name == "":
		return &Finding{Level: Failure, Message: fmt.Sprintf("%s is not deleted, but its image is in the trash", e), Fix: undelete}, nil
	case name != e.Image:
		return &Finding{Level: Failure, Message: fmt.Sprintf("%s was renamed to %s", e, name), Fix: fmt.Sprintf("rbd rename %s/%s %s", e.Pool, name, e)}, nil
	case staged && !rec.Spec.Shared && !slices.Contains(image.Features, "exclusive-lock"):
		return &Finding{Level: Failure, Message: fmt.Sprintf("%s is in use without its RBD lock", e), Fix: fmt.Sprintf("rbd feature enable %s exclusive-lock", e)}, nil
	case image.Size < rec.Spec.Size:
		return &Finding{Level: Failure, Message: fmt.Sprintf("%s was shrunk from %s to %s", e, quantity(rec.Spec.Size), quantity(image.Size)), Fix: "restore it from a snapshot or backup"}, nil
	case image.Size > rec.Spec.Size:
		return &Finding{Level: Warning, Message: fmt.Sprintf("%s has %s, and its record says %s", e, quantity(image.Size), quantity(rec.Spec.Size)), Fix: "grow its claim to that size"}, nil
	}
	return nil, nil
}
