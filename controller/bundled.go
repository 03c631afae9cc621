package controller

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/kube/bundledstate"
	"github.com/palisade-csi/palisade/internal/volume"
)

// MarkDown tells the bundled Ceph that a node's daemons are dead, and reports whether it had any OSD.
func (f FailoverStorage) MarkDown(ctx context.Context, node string) (bool, error) {
	return ceph.Run(ctx, f.Service.ceph, nil, func(session *ceph.Session) (bool, error) {
		link, err := session.HomeLink()
		if err != nil {
			return false, err
		}
		_, quorum, err := link.Quorum()
		if err == nil && slices.Contains(quorum, node) {
			err = volume.ErrUnavailable.Errorf("its monitor is still in the quorum")
		}
		if err != nil {
			return false, err
		}
		hosts, err := link.Hosts()
		i := slices.IndexFunc(hosts, func(host ceph.Host) bool { return host.Name == node })
		if i < 0 {
			return false, err
		}
		if err := link.MarkOSDsDown(hosts[i].OSDs); err != nil {
			return false, err
		}
		// Another try would mark the OSDs down again, and Ceph misses these two by itself in time.
		if err := link.FailServices(bundledstate.DaemonID(node)); err != nil {
			slog.Warn("could not have standbys take over from a silent node", "node", node, "error", err)
		}
		return true, nil
	})
}

// CephHealth returns what the monitors say of the home cluster.
func (s *Service) CephHealth(ctx context.Context) (ceph.Health, error) {
	// That is well within the time that Prometheus gives a scrape.
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	return ceph.Run(ctx, s.ceph, nil, func(session *ceph.Session) (ceph.Health, error) {
		link, err := session.HomeLink()
		if err != nil {
			return ceph.Health{}, err
		}
		return link.Health()
	})
}
