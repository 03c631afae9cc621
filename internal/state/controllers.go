package state

import (
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/stopwatch"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// A controller counts as dead once it has not announced its connection for controllerPatience.
	controllerPatience = 5 * ceph.AnnounceInterval
	// After an outage it needs time to reconnect.
	patienceAfterOutage = 15 * time.Second
	// Two readings that are further apart than longestGap have had an outage between them.
	longestGap     = 2 * time.Second
	controllerPoll = 200 * time.Millisecond

	pingTimeout = 2 * time.Second
	// maxPings bounds the wait for a live controller whose connection alone is dead. Each ping takes a second or more.
	maxPings = 10
)

// Maintenance returns the volume's pool on the connection that changes images.
func (v *Volume) Maintenance() (*ceph.Pool, error) { return MaintenancePool(v.Session, v.ID.Place) }

// MaintenancePool opens a pool on the connection that changes images. Its
// address goes on record first, so that nobody takes it for a foreign client.
func MaintenancePool(s *ceph.Session, place volume.Place) (*ceph.Pool, error) {
	link, err := s.MaintenanceLink(place.Cluster, func(s *ceph.Session, address entity.Address) error {
		connection := Connection{Address: address, Since: time.Now().UTC()}
		return Controllers.Put(s, ClientKey(place.Cluster, address), connection)
	})
	if err != nil {
		return nil, err
	}
	return link.Pool(place)
}

// ControllerSilent waits to see whether a controller has stopped using its connection. Silence counts only while Ceph
// takes writes to the object in which a heartbeat would show, so an outage makes no controller look dead.
func ControllerSilent(s *ceph.Session, cluster string, address entity.Address, awaiting string) (bool, error) {
	key := ClientKey(cluster, address)
	patience := controllerPatience
	began := time.Now()
	first, err := Controllers.Get(s, key)
	if err != nil {
		return false, err
	}
	watch := stopwatch.Stopwatch[string]{Gaps: stopwatch.Gaps{Restart: longestGap}}
	watch.Observe(first.stored, began)
	for {
		if err := Controllers.Touch(s); err != nil {
			return false, err
		}
		row, err := Controllers.Get(s, key)
		if err != nil || !watch.Shows(row.stored) {
			return false, err
		}
		silence := watch.Observe(row.stored, time.Now())
		if restarted := silence == 0; restarted || s.Client().UnansweredWithin(patienceAfterOutage) {
			patience = patienceAfterOutage
		}
		if silence >= patience {
			return true, nil
		}
		if err := s.Sleep(controllerPoll, awaiting); err != nil {
			return false, err
		}
	}
}

// Abandoned waits to see whether a controller's connection, which has missed a ping, will never let go of the image.
// A connection that is only reconnecting does not count as abandoned.
func (v *Volume) Abandoned(address entity.Address) (bool, error) {
	awaiting := "another controller, " + string(address) + ", to finish with the image"
	for range maxPings {
		silent, err := ControllerSilent(v.Session, v.ID.Cluster, address, awaiting)
		if err != nil {
			return false, err
		}
		if open, answers, err := v.PingClient(address); !open || answers || err != nil {
			return false, err
		}
		if silent {
			break
		}
	}
	return true, nil
}

// PingClient reports whether a client has the image open or locked, and whether it answers.
func (v *Volume) PingClient(address entity.Address) (open, answers bool, err error) {
	answered, err := v.Ping(pingTimeout)
	if err != nil {
		return false, false, err
	}
	users, err := v.Users()
	i := slices.IndexFunc(users, func(u entity.User) bool { return u.Address == address })
	return i >= 0, i >= 0 && slices.Contains(answered, users[i].Name), err
}
