package admin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

const dialTimeout = 2 * time.Second

func checkMonitors(ctx context.Context, d *Doctor) error {
	home, err := d.Ceph.Cluster("")
	if err != nil {
		return err
	}
	return d.checkCluster(ctx, home)
}

// checkOtherMonitors checks the other clusters. As in the driver, one that fails does not stop the rest.
func checkOtherMonitors(ctx context.Context, d *Doctor) error {
	home, homeErr := d.Ceph.Cluster("")
	clusters, err := d.Ceph.Clusters()
	if err := errors.Join(homeErr, err); err != nil {
		return err
	}
	for _, bad := range d.Ceph.BadClusters() {
		d.report(Warning, bad.Error(), "mend that entry of the cluster file, or take it out")
	}
	for _, cluster := range clusters {
		if cluster.ID == home.ID {
			continue
		}
		reach, cancel := context.WithTimeout(ctx, reachTimeout)
		if err := d.checkCluster(reach, cluster); err != nil {
			d.report(Failure, err.Error(), "")
			d.unreachable = append(d.unreachable, cluster.ID)
		}
		cancel()
	}
	return nil
}

func (d *Doctor) checkCluster(ctx context.Context, cluster ceph.Cluster) error {
	dialErrs := make([]error, len(cluster.Monitors))
	var dials sync.WaitGroup
	for i, monitor := range cluster.Monitors {
		dials.Go(func() { dialErrs[i] = dial(ctx, monitor) })
	}
	monitors, err := ceph.Run(ctx, d.Ceph, nil, func(s *ceph.Session) (ceph.Monitors, error) {
		link, err := s.Link(cluster.ID)
		if err != nil {
			return ceph.Monitors{}, err
		}
		return link.Monitors()
	})
	dials.Wait()
	for i, dialErr := range dialErrs {
		if dialErr != nil {
			d.report(Warning, fmt.Sprintf("monitor %s takes no connection: %v", cluster.Monitors[i], dialErr),
				"start it, open the way to it, or take it out of the list of monitors")
		}
	}
	if err != nil {
		return err
	}
	total := count(max(len(monitors.V1), len(monitors.V2)), "monitor")
	addresses := strings.Join(cluster.Monitors, ", ")
	d.report(OK, fmt.Sprintf("Ceph answers at %s and accepts the key; it has %s", addresses, total), "")
	return nil
}

// dial opens a TCP connection to any of a monitor's addresses.
func dial(ctx context.Context, monitor string) (err error) {
	dialer := net.Dialer{Timeout: dialTimeout}
	for _, socket := range socketsOf(monitor) {
		var conn net.Conn
		conn, err = dialer.DialContext(ctx, "tcp", socket)
		if err == nil {
			return conn.Close()
		}
	}
	return err
}

// socketsOf returns each host:port of a monitor, which may be written as [v2:10.0.0.1:3300/0,v1:10.0.0.1:6789/0].
func socketsOf(monitor string) (sockets []string) {
	if strings.HasPrefix(monitor, "[v") {
		monitor = monitor[1 : len(monitor)-1]
	}
	for _, address := range volume.SplitList(monitor) {
		address = strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(address, "v1:"), "v2:"), "/0")
		if _, _, err := net.SplitHostPort(address); err == nil {
			sockets = append(sockets, address)
		} else {
			sockets = append(sockets, address+":3300", address+":6789")
		}
	}
	return sockets
}

// checkState lets the examination go on without the state, as before an installation or with too few caps.
func checkState(ctx context.Context, d *Doctor) error {
	err := d.Reach(ctx)
	switch kind := volume.KindOf(err); {
	case err == nil:
		d.hasState = true
		d.report(OK, "the driver's state is in pool "+d.Ceph.StatePool, "")
	case kind == volume.ErrNotFound:
		d.report(Warning, err.Error(), "")
	case kind == volume.ErrInvalid, volume.KeyRefused(err):
		d.report(Failure, err.Error(), "")
	default:
		return err
	}
	return nil
}
