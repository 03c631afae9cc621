// Package noderequest carries a controller's requests to a node plugin, as RADOS notifications on
// an object that the plugin watches. The single writer never depends on it.
package noderequest

import (
	"context"
	"encoding/json"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	answerTimeout = 5 * time.Second
	relistenPause = 500 * time.Millisecond
)

// Verb is what a node is asked to do with a mapping.
type Verb string

const (
	// Limit applies the limits that the volume's record has now.
	Limit Verb = "limit"
	// Pause holds back new writes until Resume, or until the mapper's own timer ends it.
	Pause Verb = "pause"
	// Resume ends a pause, and fails unless that has held all along.
	Resume Verb = "resume"
)

// Request is about one holder's mapping.
type Request struct {
	Verb   Verb           `json:"verb"`
	Node   string         `json:"node"`
	Handle string         `json:"handle"`
	Client entity.Address `json:"client"`
	// Token ties a Resume to its Pause.
	Token string `json:"token,omitempty"`
}

// To returns the request for a holder that has a client.
func To(holder record.Holder, verb Verb, token string) Request {
	return Request{Verb: verb, Node: holder.Node, Handle: holder.Handle, Client: holder.Client.Address, Token: token}
}

type answer struct {
	Kind  volume.Kind `json:"kind,omitempty"`
	Error string      `json:"error,omitempty"`
}

func objectOf(node string) string { return "palisade.node." + node }

// Ask sends the requests side by side, waits for all of them, and returns nil if each was carried out.
func Ask(ctx context.Context, client *ceph.Client, requests []Request) error {
	var group errgroup.Group
	for _, request := range requests {
		group.Go(func() error { return ceph.Do(ctx, client, nil, request.send) })
	}
	return group.Wait()
}

func (r Request) send(s *ceph.Session) error {
	pool, err := state.OwnPool(s)
	if err != nil {
		return err
	}
	message, err := json.Marshal(r)
	if err != nil {
		return err
	}
	done := s.Awaiting("the plugin of node " + r.Node)
	answers, err := pool.Ask(objectOf(r.Node), message, answerTimeout)
	done()
	if err != nil {
		return err
	}
	err = volume.ErrUnavailable.Errorf("the plugin of node %q, which has the volume, does not answer: "+
		"it is down, busy, or older than this controller", r.Node)
	for _, encoded := range answers {
		var reply answer
		if json.Unmarshal(encoded, &reply) != nil {
			continue
		}
		if reply.Error == "" {
			return nil
		}
		err = reply.Kind.Errorf("node %q: %s", r.Node, reply.Error)
	}
	return err
}

// Serve carries out the requests for a node until ctx ends.
func Serve(ctx context.Context, client *ceph.Client, node string, carryOut func(context.Context, Request) error) {
	respond := func(message []byte) []byte {
		ctx, cancel := context.WithTimeout(ctx, answerTimeout-time.Second)
		defer cancel()
		var request Request
		var reply answer
		err := json.Unmarshal(message, &request)
		if err == nil {
			err = carryOut(ctx, request)
		}
		if err != nil {
			reply = answer{Kind: volume.KindOf(err), Error: err.Error()}
		}
		encoded, _ := json.Marshal(reply) // two strings
		return encoded
	}
	for ctx.Err() == nil {
		err := ceph.Do(ctx, client, nil, func(s *ceph.Session) error {
			pool, err := state.OwnPool(s)
			if err != nil {
				return err
			}
			return pool.Listen(objectOf(node), respond)
		})
		if err != nil {
			slog.Debug("not listening for controllers", "error", err) // the heartbeat reports an outage
			select {
			case <-time.After(relistenPause):
			case <-ctx.Done():
			}
		}
	}
}

// Forget removes a node's object.
func Forget(s *ceph.Session, node string) error {
	pool, err := state.OwnPool(s)
	if err != nil {
		return err
	}
	return pool.RemoveObject(objectOf(node))
}
