package ceph

import (
	"context"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// A call on a maintenance connection has no timeout: a call that had timed out might still land, and only a
// blocklisting would rule that out. These limits bound how many such calls can wait for a part of Ceph that is down.
const (
	// maxMaintainers leaves sessions for attaching and fencing.
	maxMaintainers = maxSessions * 3 / 4
	// A session that waits to become a maintainer takes up one of maxSessions, so it gives up soon.
	maintainerPatience = time.Second
	// maxStuck is how many connections may be left to finish their calls while a new one takes over.
	maxStuck = 2
)

const (
	// AnnounceInterval is how often a maintenance connection that is in use is announced again.
	AnnounceInterval = time.Second
	announceTimeout  = 5 * time.Second
)

// MaintenanceLink connects to a cluster for changing images. Announce puts the connection's address on record
// before its first use. It is called again while the connection is in use, to show that its owner lives.
func (s *Session) MaintenanceLink(cluster string, announce func(*Session, entity.Address) error) (*Link, error) {
	if err := s.becomeMaintainer(); err != nil {
		return nil, err
	}
	link, err := s.link(linkKey{cluster: cluster, use: maintenance, own: len(s.secrets) == 0})
	if err != nil {
		return nil, err
	}
	link.announceMu.Lock()
	defer link.announceMu.Unlock()
	if !link.announced {
		if err := announce(s, link.address); err != nil {
			return nil, err
		}
		link.announced = true
		s.client.mu.Lock()
		defer s.client.mu.Unlock()
		s.client.own[link.address] = true
		go s.client.keepAnnouncing(link.sharedConn, announce)
	}
	return link, nil
}

func (s *Session) becomeMaintainer() error {
	if s.stopMaintaining != nil {
		return nil
	}
	select {
	case s.client.maintainers <- struct{}{}:
	case <-time.After(maintainerPatience):
		return unavailable("%d changes to images are already waiting for Ceph: try again", maxMaintainers)
	}
	done := s.client.Linger()
	s.stopMaintaining = func() { <-s.client.maintainers; done() }
	return nil
}

func (c *Client) keepAnnouncing(shared *sharedConn, announce func(*Session, entity.Address) error) {
	for range time.Tick(AnnounceInterval) {
		c.mu.Lock()
		inUse, retired := shared.users > 0, shared.retired
		c.mu.Unlock()
		if shared.blocklisted.Load() || (retired && !inUse) {
			return
		}
		if inUse {
			ctx, cancel := context.WithTimeout(context.Background(), announceTimeout)
			// A failure is ignored, as the next round tries again.
			_ = Do(ctx, c, nil, func(s *Session) error { return announce(s, shared.address) })
			cancel()
		}
	}
}

// Owns reports whether this client has, or had, the maintenance connection of that address.
func (c *Client) Owns(address entity.Address) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.own[address]
}
