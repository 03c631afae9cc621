package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

func checkFences(ctx context.Context, d *Doctor) error {
	ledger, err := d.Fences(ctx)
	if err != nil {
		return err
	}
	for _, f := range ledger.Fences {
		d.add(judgeFence(f, time.Now())...)
	}
	d.allWell("the blocklist agrees with the ledger's " + count(len(ledger.Fences), "fence"))
	return nil
}

func judgeFence(f Fence, now time.Time) []Finding {
	found := func(level Level, problem, fix string) []Finding {
		about := fmt.Sprintf("client %s, fenced from volume %s,", f.Client, f.Volume)
		return []Finding{finding(level, about+problem, fix)}
	}
	switch {
	case f.Gone, f.stored.Due(now):
		return nil
	case f.Blocklist == Unlisted:
		return found(Failure, " is not on the blocklist and can write again",
			"a running controller puts it back within seconds: see its log")
	case f.Blocklist == ListedBriefly:
		return found(Warning, " is on the blocklist for less than a year",
			"keep a controller running, which puts it back when it ends")
	case errors.Is(f.problem, ceph.ErrUnknownCluster):
		return found(Warning, " is in cluster "+f.Cluster+", which is not in the cluster file", "")
	case f.problem != nil:
		return found(Failure, " cannot be checked: "+f.Problem, "")
	}
	return nil
}

func checkRecords(ctx context.Context, d *Doctor) error {
	entries, err := d.allVolumes(ctx)
	if err != nil {
		return err
	}
	for _, handle := range keys(d.listed) {
		if !slices.ContainsFunc(entries, func(e entry) bool { return e.ID == handle || e.at.String() == handle }) {
			d.report(Warning, "volume "+handle+" is listed, but its record or its pool is gone",
				`if ceph-csi or a person deleted it, remove that key from palisade.volumes in the state pool: `+
					`"rados rmomapkey"`)
		}
	}
	d.askDaemons(ctx, entries)
	findings, err := forEach(ctx, d.Admin, entries, func(s *ceph.Session, e entry) ([]Finding, error) {
		findings, err := checkVolume(s, e, d.seenNodes)
		if err != nil && !errors.Is(err, ceph.Blocklisted) {
			return append(findings, finding(Failure, fmt.Sprintf("%s: %v", e.title(), err), "")), nil
		}
		return findings, err
	})
	d.add(slices.Concat(findings...)...)
	if slices.ContainsFunc(entries, func(e entry) bool { return e.daemons != nil && e.daemons.manager != nil }) {
		d.report(Warning, "some subvolumes were not looked for, as the manager is down or refuses this key", "")
	}
	if err == nil {
		d.allWell("Ceph agrees with the records of " + count(len(entries), "volume"))
	}
	return err
}

// checkVolume reports a volume's health, and where its image differs from its record.
func checkVolume(s *ceph.Session, e entry, nodes Nodes) ([]Finding, error) {
	examined, err := examine(s, e, nodes)
	if err != nil {
		return nil, err
	}
	findings := judgeVolume(examined, e)
	if e.rec == nil || e.at.OnCephFS() || examined.Phase == record.Purging ||
		examined.hasCondition(volume.ImageMissing) {
		return findings, nil
	}
	v, err := e.open(s)
	if err != nil {
		return nil, err
	}
	name, nameErr := v.Image().Name()
	image, imageErr := v.Image().Info()
	rec, recordErr := v.Load()
	if err := errors.Join(nameErr, imageErr, recordErr); err != nil {
		return findings, volume.IgnoreNotFound(err) // it was purged meanwhile
	}
	if rec.Stored() != e.rec.Stored() {
		return findings, nil // the driver is changing it, so its image and its record may differ for now
	}
	return append(findings, judgeImage(e, name, image)...), nil
}

func judgeVolume(examined Volume, e entry) (findings []Finding) {
	for _, condition := range examined.Health {
		level := Failure
		if condition.Severity == volume.Degraded && condition.Reason != volume.ForeignClient {
			level = Warning
		}
		message := fmt.Sprintf("%s: %s", e.title(), condition.Message)
		findings = append(findings, finding(level, message, "palisade who "+record.Argument(e.ID)))
	}
	for _, keeper := range examined.KeptFor {
		if fix := fixOf(keeper, e); fix != "" {
			message := fmt.Sprintf("%s: deleted data is kept for %s", e.title(), keeper)
			findings = append(findings, finding(Warning, message, fix))
		}
	}
	return findings
}

// fixOf returns "" for a keeper that needs no mending.
func fixOf(keeper rbdbackend.Keeper, e entry) string {
	if e.at.OnCephFS() && keeper.Kind == rbdbackend.ForeignSnapshot {
		return fmt.Sprintf(`"palisade undelete %s" to use it, or, if no VolumeSnapshot has that snapshot, `+
			`"ceph fs subvolume snapshot rm %s %s %s %s" to let it go`,
			e.ID, e.Pool, e.Image, keeper.Name, e.rec.Spec.Subvolume.Group)
	}
	image := "--pool " + e.Pool + " --image-id " + e.at.Image
	if e.at.Namespace != "" {
		image += " --namespace " + e.at.Namespace
	}
	switch keeper.Kind {
	case rbdbackend.ForeignSnapshot:
		return fmt.Sprintf(`"palisade undelete %s" to use it, or "rbd snap rm %s --snap %s" to let it go`,
			e.ID, image, keeper.Name)
	case rbdbackend.ProtectedSnapshot:
		return fmt.Sprintf("rbd snap unprotect %s --snap %s", image, keeper.Name)
	case rbdbackend.FormerClone:
		return "restart the pods that have that clone read-only"
	default:
		return ""
	}
}

// judgeImage compares an image with its record. An empty name means that the image is in the trash.
func judgeImage(e entry, name string, image rbd.Info) []Finding {
	found := func(level Level, fix, format string, args ...any) []Finding {
		return []Finding{finding(level, e.title()+" "+fmt.Sprintf(format, args...), fix)}
	}
	spec, undelete := e.rec.Spec, "palisade undelete "+e.ID
	image.Size -= spec.HeaderSize()
	staged := slices.ContainsFunc(e.rec.Holders, func(h record.Holder) bool { return h.Client != nil })
	switch {
	case e.deleted() && e.rec.Trashed && name != "":
		return found(Warning, undelete,
			"was deleted, and its image is out of the trash as %s, so it is never purged", name)
	case e.deleted():
		return nil
	case name == "":
		return found(Failure, undelete, "is not deleted, but its image is in the trash")
	case name != e.Image:
		return found(Failure, fmt.Sprintf("rbd rename %s/%s %s", e.Pool, name, e), "was renamed to %s", name)
	case staged && !spec.Shared && !slices.Contains(image.Features, "exclusive-lock"):
		return found(Failure, fmt.Sprintf("rbd feature enable %s exclusive-lock", e), "is in use without its RBD lock")
	case image.Size < spec.Size:
		return found(Failure, "restore it from a snapshot or backup",
			"was shrunk from %s to %s", quantity(spec.Size), quantity(image.Size))
	case image.Size > spec.Size:
		return found(Warning, "grow its claim to that size",
			"has %s, and its record says %s", quantity(image.Size), quantity(spec.Size))
	}
	return nil
}
