//go:build failpoints

// Package model checks the production packages fencing, record and staging in every interleaving
// of a bounded number of calls and faults, against a model of Ceph and of the nodes.
package model

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
)

const (
	controllers = 2
	nodes       = 3
	// spare is a node that takes no part until the volume is to be had again.
	spare      = nodes + 1
	maxClients = 7
)

// set holds small numbers: clients or epochs.
type set uint8

func (s set) has(n uint8) bool { return s&only(n) != 0 }
func only(n uint8) set         { return 1 << n }

// clientID counts from 1, so that 0 is none.
type clientID = uint8

type clientKind uint8

const (
	fuseClient clientKind = iota
	kernelClient
	deadController
	foreignClient
)

// client is one Ceph client.
type client struct {
	kind  clientKind
	node  uint8
	epoch uint8
	// ahead holds the clients whose writes cannot land on an object that this one has touched: those that have
	// closed, and those blocklisted in its OSD map and in every later one. An OSD learns of no others in time.
	ahead set
}

// world is Ceph and the nodes' machines, and what the promises need to be remembered.
type world struct {
	rec     recordID
	clients [maxClients + 1]client
	count   clientID

	listed, brief, watching set
	// shutOut holds the clients that the OSD of the image's header knows to be blocklisted.
	shutOut set
	locker  clientID
	mds     mds

	mapping [spare + 1]clientID
	boots   [spare + 1]uint8

	// writers were allowed I/O at some time. Quiet clients have none in flight, and will send none.
	writers, quiet set
	// abandoned clients belong to no mapping any more.
	abandoned set
	// doomed holds the epochs that a call had the right to revoke.
	doomed set
	// dataOf is the last client that gave the volume to a pod.
	dataOf clientID
}

func addressOn(node uint8, id clientID) entity.Address {
	return entity.Address(fmt.Sprintf("%s:0/%d", hostOf(node), id))
}

func hostOf(node uint8) string { return fmt.Sprintf("10.0.0.%d", node) }
func nodeName(node uint8) string {
	if node == 0 {
		return ""
	}
	return fmt.Sprintf("node-%d", node)
}

func clientAt(address entity.Address) clientID {
	_, nonce, _ := strings.Cut(string(address), "/")
	id, _ := strconv.ParseUint(nonce, 10, 8)
	return clientID(id)
}

func (w *world) fenced() set { return w.listed &^ w.brief }

func (w *world) connect(kind clientKind, node, epoch uint8) clientID {
	w.count++
	w.clients[w.count] = client{kind: kind, node: node, epoch: epoch, ahead: w.fenced() | w.quiet}
	return w.count
}

// open watches and locks the image. The lock is had for the asking, so that no promise rests
// on it, and Ceph blocklists for an hour a locker whose watch has lapsed.
func (w *world) open(id clientID, takesLock bool) bool {
	w.shutOut |= w.clients[id].ahead & w.listed
	if w.shutOut.has(id) {
		return false
	}
	w.watching |= only(id)
	if !takesLock {
		return true
	}
	if w.locker != 0 && !w.watching.has(w.locker) && !w.listed.has(w.locker) {
		w.listed |= only(w.locker)
		w.brief |= only(w.locker)
	}
	w.locker = id
	return true
}

// close is a flush and an unmap that Ceph acknowledged.
func (w *world) close(id clientID) {
	if !w.shutOut.has(id) {
		w.watching &^= only(id)
		if w.locker == id {
			w.locker = 0
		}
	}
	w.silence(id)
	w.abandon(id)
}

func (w *world) abandon(id clientID) {
	w.abandoned |= only(id)
	if node := w.clients[id].node; w.mapping[node] == id {
		w.mapping[node] = 0
	}
}

func (w *world) silence(id clientID) {
	w.quiet |= only(id)
	for other := clientID(1); other <= w.count; other++ {
		if !w.writers.has(other) {
			w.clients[other].ahead |= only(id)
		}
	}
}

// reboot ends a node's clients and their writes. Their watches and locks stay.
func (w *world) reboot(node uint8) {
	w.boots[node]++
	for id := clientID(1); id <= w.count; id++ {
		if c := w.clients[id]; c.node == node && c.kind <= kernelClient && !w.quiet.has(id) {
			w.silence(id)
			w.abandon(id)
		}
	}
}

func (w *world) unlist(id clientID) {
	w.listed &^= only(id)
	w.brief &^= only(id)
	w.shutOut &^= only(id)
	w.mds.knows &^= only(id)
	w.mds.barrier &^= only(id)
	for other := clientID(1); other <= w.count && !w.quiet.has(id); other++ {
		w.clients[other].ahead &^= only(id)
	}
}

// imageUsers is who has the image open, in a form that can be compared.
type imageUsers struct {
	watching, listed set
	locker           clientID
	clients          [maxClients + 1]client
}

func (w *world) users() imageUsers {
	users := imageUsers{watching: w.watching, locker: w.locker}
	for id := clientID(1); id <= w.count; id++ {
		if users.has(id) {
			users.clients[id] = client{kind: w.clients[id].kind, node: w.clients[id].node}
		}
	}
	return users
}

func (u imageUsers) has(id clientID) bool { return u.watching.has(id) || u.locker == id }

func (u imageUsers) list() (users []entity.User) {
	for id := clientID(1); id <= maxClients; id++ {
		if kind := u.clients[id].kind; u.has(id) {
			users = append(users, entity.User{
				Address: addressOn(u.clients[id].node, id), Name: fmt.Sprintf("client.%d", id),
				Watching: u.watching.has(id), Locking: u.locker == id,
				Kernel: kind == kernelClient || kind == foreignClient,
			})
		}
	}
	return users
}

// recordID stands for one encoded record.
type recordID uint32

// records gives each distinct record an id, so that a state is small.
type records struct {
	ids     map[string]recordID
	decoded []*record.Record
}

func (r *records) intern(stored string) recordID {
	id, known := r.ids[stored]
	if !known {
		rec, err := record.Decode(stored)
		if err != nil {
			panic(err)
		}
		id = recordID(len(r.decoded))
		r.ids[stored], r.decoded = id, append(r.decoded, rec)
	}
	return id
}
