package cephfs

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/keyed"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Session is a client's session with one MDS.
type Session struct {
	Address entity.Address
	// Name is Ceph's, as in client.4123.
	Name string
	// Open is false for one that is stale, or on its way in or out.
	Open bool
	// Root is the folder that the client has mounted, and Host its machine, both as the client says.
	Root, Host string
}

// Sessions lists the sessions of every active MDS of the filesystem on that metadata pool.
func Sessions(metadata *ceph.Pool) ([]Session, error) { return inquiries.share(metadata, false) }

// SessionsAfterBarrier is Sessions, once each MDS has the newest OSD map.
func SessionsAfterBarrier(metadata *ceph.Pool) ([]Session, error) {
	return inquiries.share(metadata, true)
}

// SessionsOf is Sessions for a caller that looks for those clients. A listing of many volumes asks about each, so it
// takes an answer that is a moment old, if that shows them all alive.
func SessionsOf(metadata *ceph.Pool, clients []entity.Address) ([]Session, error) {
	last := inquiries.lastAnswer(inquiryKey(metadata, false))
	lapsed := func(client entity.Address) bool {
		return !slices.ContainsFunc(last.sessions, func(s Session) bool { return s.Address == client && s.Open })
	}
	if time.Since(last.began) < answerLifetime && !slices.ContainsFunc(clients, lapsed) {
		return last.sessions, nil
	}
	return Sessions(metadata)
}

// ProbeFencing returns why the link's key could not confirm a fence on this filesystem just now, or nil.
func ProbeFencing(metadata *ceph.Pool) error {
	last := inquiries.lastAnswer(inquiryKey(metadata, false))
	if last.err == nil && time.Since(last.began) < probeLifetime {
		return nil
	}
	_, err := Sessions(metadata)
	return err
}

const (
	answerLifetime = 2 * time.Second
	// probeLifetime spares most publishes the wait for the MDS.
	probeLifetime = 10 * time.Minute
)

// sharedInquiries lets one inquiry answer all who asked before it began, as when a node with many volumes is fenced.
type sharedInquiries struct {
	turns keyed.Mutex
	mu    sync.Mutex
	last  map[string]answer
}

type answer struct {
	began    time.Time
	sessions []Session
	err      error
}

var inquiries = sharedInquiries{last: map[string]answer{}}

func inquiryKey(metadata *ceph.Pool, barrier bool) string {
	login := metadata.Link.Login()
	return fmt.Sprintln(login.Cluster, metadata.Place.Pool, login.User, volume.Digest(string(login.Key)), barrier)
}

func (q *sharedInquiries) lastAnswer(key string) answer {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.last[key]
}

func (q *sharedInquiries) share(metadata *ceph.Pool, barrier bool) ([]Session, error) {
	asked, key := time.Now(), inquiryKey(metadata, barrier)
	defer metadata.Link.Session().Awaiting("the MDS to list its sessions")()
	unlock, err := q.turns.Lock(metadata.Context(), key)
	if err != nil {
		return nil, err
	}
	defer unlock()
	last := q.lastAnswer(key)
	if last.began.After(asked) {
		return last.sessions, last.err
	}
	last = answer{began: time.Now()}
	last.sessions, last.err = inquire(metadata, barrier)
	if metadata.Context().Err() == nil { // or the error is this caller's alone
		q.mu.Lock()
		defer q.mu.Unlock()
		q.last[key] = last
	}
	return last.sessions, last.err
}

func inquire(metadata *ceph.Pool, barrier bool) ([]Session, error) {
	question := inquiry{Login: metadata.Link.Login()}
	if barrier {
		epoch, err := metadata.Link.OSDMapEpoch()
		if err != nil {
			return nil, err
		}
		question.Epoch = epoch
	}
	// Read after the epoch. A server that takes a rank later starts with an OSD map that is newer still.
	fs, err := On(metadata)
	if err != nil {
		return nil, err
	}
	if question.Servers, err = fs.activeServers(); err != nil {
		return nil, err
	}
	return question.askInChild(metadata.Context())
}
