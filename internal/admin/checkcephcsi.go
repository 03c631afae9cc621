package admin

import (
	"context"
	"fmt"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
)

// checkCephCSI lists the PVs that cannot move to Palisade. It works before Palisade is installed.
func checkCephCSI(ctx context.Context, d *Doctor) error {
	if d.Kube == nil {
		return nil
	}
	listing, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	pvs, err := d.Kube.Volumes.List(listing)
	if err != nil {
		d.report(Warning, fmt.Sprintf("could not look for ceph-csi's PVs: %v", err), "")
		return nil
	}
	verdicts, err := ask(ctx, d.Admin, func(s *ceph.Session) ([]cephcsi.Verdict, error) {
		return cephcsi.Survey(s, pvs)
	})
	movable := 0
	for _, verdict := range verdicts {
		if verdict.Obstacle == nil {
			movable++
			continue
		}
		d.report(Warning, fmt.Sprintf("%s cannot move: %v", describePV(verdict.PV), verdict.Obstacle), "")
	}
	if len(verdicts) > 0 {
		d.report(OK, fmt.Sprintf("%d of ceph-csi's %s can move to Palisade", movable, count(len(verdicts), "PV")), "")
	}
	return err
}
