package ceph

import (
	"errors"
	"strconv"
	"syscall"
)

// MarkOSDsDown spares the wait for their peers to miss them. One that is alive comes back up within seconds.
// Its successors still wait for its read leases to run out, so it serves no stale read.
func (l *Link) MarkOSDsDown(osds []int) error {
	down := command{Prefix: "osd down"}
	for _, osd := range osds {
		down.IDs = append(down.IDs, strconv.Itoa(osd))
	}
	_, err := l.command(down)
	return err
}

// FailServices has standbys take over from the manager and the MDS with that id, if there are any.
func (l *Link) FailServices(id string) error {
	_, managerErr := l.command(command{Prefix: "mgr fail", Who: id})
	if errors.Is(managerErr, syscall.ENOENT) {
		managerErr = nil
	}
	_, err := l.command(command{Prefix: "mds fail", MDS: id})
	return errors.Join(managerErr, err)
}
