//go:build e2e

package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

// A writer is a workload of one pod that runs ./writer on the claim of the same name.
type writer struct {
	Name, Journals string
	// Kind is Deployment, Job, or empty for a StatefulSet.
	Kind          string
	Block, OptOut bool
	// After is the failover-after annotation, Node the only node for the pod, and OtherDisk a second claim.
	After, Node, Toleration, OtherDisk string
	// Claim, if set, is one that it shares. Writers with the same Lock take turns at one file, and have one journal.
	Claim, Lock string
	// StopSeconds is how long the pod goes on writing once it is told to stop.
	StopSeconds int
}

// pod is for a StatefulSet.
func (w writer) pod() string { return w.Name + "-0" }

func (s *suite) startWriter(t *testing.T, c claim, optOut bool) writer {
	t.Helper()
	w := writer{Name: c.Name, Journals: filepath.Join(s.Dir, "journals"), Block: c.Block, OptOut: optOut}
	c.Lasting = true
	s.create(t, c, w)
	return w
}

// startOn starts writers on a node, each with a claim of its own, and returns them once they write.
func (s *suite) startOn(t *testing.T, node *cluster.Host, writers ...writer) []writer {
	t.Helper()
	s.prefer(t, node)
	start := time.Now()
	var objects []object
	for i, w := range writers {
		writers[i].Journals = filepath.Join(s.Dir, "journals")
		objects = append(objects, claim{Name: w.Name, Block: w.Block, Lasting: true}, writers[i])
	}
	s.create(t, objects...)
	for _, w := range writers {
		w.awaitAckOn(t, node, start)
	}
	return writers
}

// removeWriters deletes their claims too, and waits until their pods are gone.
func (s *suite) removeWriters(t *testing.T, writers ...writer) {
	t.Helper()
	arguments, names := []string{"delete", "--wait=false"}, []string{}
	for _, w := range writers {
		w.checkJournal(t)
		arguments, names = append(arguments, cmp.Or(w.Kind, "StatefulSet")+"/"+w.Name, "pvc/"+w.Name), append(names, w.Name)
	}
	s.kubectl(t, arguments...)
	s.awaitKubectl(t, "delete", "pods", "--selector=writer in ("+strings.Join(names, ",")+")")
}

// An entry is a line of a writer's journal.
type entry struct {
	event  string
	number int
	node   string
	at     time.Time
}

func (w writer) journal(t *testing.T) []entry {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(w.Journals, cmp.Or(w.Lock, w.Name)))
	if !errors.Is(err, fs.ErrNotExist) {
		must(t, err)
	}
	var entries []entry
	for line := range strings.Lines(string(text)) {
		if !strings.HasSuffix(line, "\n") {
			break // It is being written.
		}
		var e entry
		var milliseconds int64
		_, err := fmt.Sscan(line, &e.event, &e.number, &e.node, &milliseconds)
		must(t, err)
		e.at = time.UnixMilli(milliseconds)
		entries = append(entries, e)
	}
	return entries
}

// await returns the first entry after a time that matches.
func (w writer) await(t *testing.T, after time.Time, what string, match func(entry) bool) (found entry) {
	t.Helper()
	eventually(t, func() error {
		entries := w.journal(t)
		i := slices.IndexFunc(entries, func(e entry) bool { return e.at.After(after) && match(e) })
		if i < 0 {
			return fmt.Errorf("writer %s has no %s; its journal ends with %v", w.Name, what, entries[max(0, len(entries)-2):])
		}
		found = entries[i]
		return nil
	})
	return found
}

func (w writer) awaitAck(t *testing.T, after time.Time) entry {
	t.Helper()
	return w.await(t, after, "new record", func(e entry) bool { return e.event == "ack" })
}

func (w writer) awaitAckOn(t *testing.T, node *cluster.Host, after time.Time) entry {
	t.Helper()
	return w.await(t, after, "record on "+node.Name, func(e entry) bool { return e.event == "ack" && e.node == node.Name })
}

// awaitMove returns when the writer first wrote on another node, having checked that it lost nothing.
func (w writer) awaitMove(t *testing.T, from *cluster.Host, after time.Time) time.Time {
	t.Helper()
	ack := w.await(t, after, "record off "+from.Name, func(e entry) bool { return e.event == "ack" && e.node != from.Name })
	w.checkJournal(t)
	return ack.at
}

// awaitRestart is awaitMove for a new pod on any node.
func (w writer) awaitRestart(t *testing.T, after time.Time) time.Time {
	t.Helper()
	found := w.await(t, after, "new start", func(e entry) bool { return e.event == "found" })
	ack := w.awaitAck(t, found.at.Add(-time.Millisecond))
	w.checkJournal(t)
	return ack.at
}

// checkJournal checks the promises: a writer that starts finds every record acknowledged so far, and from then on
// no earlier writer has a record acknowledged.
func (w writer) checkJournal(t *testing.T) {
	t.Helper()
	var holder entry
	acknowledged := 0
	for _, e := range w.journal(t) {
		switch {
		case e.event == "found" && e.number < acknowledged:
			t.Fatalf("writer %s found %d records on %s, but %d had been acknowledged", w.Name, e.number, e.node, acknowledged)
		case e.event == "found":
			holder = e
		case e.event == "ack" && e.node != holder.node:
			t.Fatalf("writer %s had record %d acknowledged on %s after %s had taken over with %d",
				w.Name, e.number, e.node, holder.node, holder.number)
		case e.event == "ack":
			acknowledged = e.number
		}
	}
}

// awaitWriters waits until every writer is writing, and checks their journals.
func (s *suite) awaitWriters(t *testing.T) {
	t.Helper()
	now := time.Now()
	for _, w := range s.writers {
		w.awaitAck(t, now)
		w.checkJournal(t)
	}
}

// prefer makes new pods of the writers go to that node.
func (s *suite) prefer(t *testing.T, node *cluster.Host) {
	t.Helper()
	s.kubectl(t, "label", "nodes", "--all", "e2e/preferred-")
	s.kubectl(t, "label", "node", node.Name, "e2e/preferred=true")
}

// gatherOn moves the writers to a node, as an ordinary restart of their pods would.
func (s *suite) gatherOn(t *testing.T, node *cluster.Host) {
	t.Helper()
	s.prefer(t, node)
	start := time.Now()
	s.kubectl(t, "delete", "pods", "--selector=writer", "--field-selector=spec.nodeName!="+node.Name, "--wait=false")
	for _, w := range s.writers {
		w.awaitAckOn(t, node, start)
	}
}

// gatherAwayFromCeph gathers the writers on one of the two nodes without the lab Ceph, moving none if it can.
func (s *suite) gatherAwayFromCeph(t *testing.T) (holder, other *cluster.Host) {
	t.Helper()
	holder, other = s.nodes[1], s.nodes[2]
	if s.pod(t, s.writers[0].pod()).Spec.NodeName == other.Name {
		holder, other = other, holder
	}
	s.gatherOn(t, holder)
	return holder, other
}
