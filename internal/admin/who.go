package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

const recentFences = 5

// Who is all that uses one volume.
type Who struct {
	Volume
	Pods    []Pod    `json:"pods"`
	Clients []Client `json:"clients"`
	// Fences are the latest few, newest first.
	Fences []Fence  `json:"fences"`
	Next   []string `json:"next"`
	// Problems say what could not be found out.
	Problems []string `json:"problems,omitempty"`

	instance string
}

// Who finds out who uses a volume.
func (a *Admin) Who(ctx context.Context, name string) (*Who, error) {
	e, err := a.find(ctx, name, false)
	if err != nil {
		return nil, err
	}
	if e.at == (volume.ID{}) {
		return nil, e.problem
	}
	e = a.withDaemons(ctx, e)
	who, err := ask(ctx, a, func(s *ceph.Session) (*Who, error) {
		nodes, err := readNodes(s, e.heldBy)
		if err != nil {
			return nil, err
		}
		who := &Who{Problems: e.daemons.problems(e.Pool)}
		var volumeErr, clientsErr error
		who.Volume, volumeErr = examine(s, e, nodes)
		who.Clients, clientsErr = clientsOf(s, e)
		fences, err := readFences(s, func(f Fence) bool {
			id, _ := volume.ParseID(f.VolumeID) // a fence may have none
			return identityOf(id) == identityOf(e.at)
		})
		who.Fences = fences[:min(len(fences), recentFences)]
		return who, errors.Join(volumeErr, clientsErr, err)
	})
	if err != nil {
		return nil, err
	}
	measuring, cancel := context.WithTimeout(ctx, measureTime)
	defer cancel()
	who.measure(measuring, a)
	who.instance = a.Instance
	who.Pods = a.podsOf(ctx, e.Claim)
	who.Next = who.advise()
	return who, nil
}

func (w *Who) advise() (next []string) {
	say := func(format string, args ...any) { next = append(next, fmt.Sprintf(format, args...)) }
	switch {
	case w.hasCondition(volume.AccessDenied):
		say(`This key may not read the volume: "palisade doctor" says which caps it lacks.`)
	case w.Phase == "":
		say("The record must be readable before anyone gets the volume: " +
			"upgrade Palisade if the record is newer, or else mend it as the runbook says.")
	case w.Phase == record.Creating:
		say("The volume is still being created: a copy takes as long as Ceph's manager needs for its files.")
	case w.Phase == record.Deleting:
		say(`The volume was deleted: "palisade undelete %s" brings it back.`, w.argument())
	case w.Phase == record.Purging:
		say("The volume was deleted, and its data is being removed.")
	case w.hasCondition(volume.ImageMissing):
		say("The %s is gone: restore the data from a backup into a new claim, and delete this one.", w.kind())
	case w.hasCondition(volume.MDSUnavailable):
		say(`Mounts hang, and no fence is confirmed, until an MDS answers: see "ceph fs status".`)
	}
	sharers := 0
	for _, holder := range w.Holders {
		release := record.ReleaseCommand(w.Image, holder.Node, len(w.Holders))
		switch pod := w.podOn(holder.Node); {
		case holder.State == record.Revoking:
			say(`The fence of node %q is not confirmed, so nobody gets the volume: `+
				`"%s" finishes it, or says why it cannot.`, holder.Node, release)
		case holder.State == record.Released:
			say("Node %q was fenced, and any other node can have the volume: "+
				"delete %s, with --force if the node is dead.", holder.Node, pod)
		case !holder.Alive && holder.Access.SharesFiles():
			say(`Node %q is silent, and other nodes may wait for its files and locks: "%s" fences it now.`,
				holder.Node, release)
		case !holder.Alive:
			say(`Node %q is silent. Another node that asks for the volume gets it after the takeover time, `+
				`unless its mapping still runs; "%s" fences it now.`, holder.Node, release)
		case holder.Access.SharesFiles(): // it is in no other node's way
			sharers++
		default:
			say(`To free the volume, stop %s. If that cannot be done, fence it with "%s".`, pod, release)
		}
	}
	if sharers > 0 && !w.hasCondition(volume.MDSUnavailable) {
		say(`More nodes can share the volume. If a mount hangs, fence it with "palisade release %s --node NODE".`,
			w.argument())
	}
	for _, client := range w.Clients {
		switch {
		case client.Owner != OwnerForeign:
		case w.CephFS != nil:
			say(`Client %s is not Palisade's, and keeps no node from the volume. If it hangs with a file or a lock, `+
				`fence it with "palisade release %s --client %[1]s".`, client.Address, w.argument())
		default:
			say(`Client %s is not Palisade's: unmap or unlock the image on host %s, `+
				`or fence it with "palisade release %s --client %s".`,
				client.Address, client.Address.Host(), w.Image, client.Address)
		}
	}
	if len(next) == 0 {
		say("Nobody holds the volume: any node can have it.")
	}
	return next
}

func (v Volume) kind() string {
	if v.CephFS != nil {
		return "subvolume"
	}
	return "image"
}

func (v Volume) hasCondition(reason volume.Reason) bool {
	return slices.ContainsFunc(v.Health, func(c volume.Condition) bool { return c.Reason == reason })
}

func (w *Who) podOn(node string) string {
	var names []string
	for _, pod := range w.Pods {
		if pod.Node == nodeName(node) {
			names = append(names, pod.Name)
		}
	}
	if len(names) == 0 {
		return fmt.Sprintf("its pod on node %q", nodeName(node))
	}
	return "pod " + strings.Join(names, " and pod ")
}

func (w *Who) String() string {
	var out page
	summary := [][]string{
		{"Volume:", w.Names.String()}, {"Id:", w.ID}, {"PV:", w.PV}, {"Claim:", w.Claim},
		{"Size:", quantity(w.Size).String()}, {"Used:", w.roughlyUsed()}, {"Health:", w.healthSummary()},
	}
	if w.Encrypted {
		summary = append(summary, []string{"Encrypted:", "LUKS2"})
	}
	if w.CephFS != nil {
		summary = append(summary, []string{"Path:", w.CephFS.Path})
	}
	if !w.Deleted.IsZero() {
		summary = append(summary, []string{"Deleted:", stamp(w.Deleted) + ", kept " + w.kept()})
	}
	var holders, pods [][]string
	var problems []string
	for _, h := range w.Holders {
		since := fmt.Sprintf("%s (%s)", stamp(h.Since), ago(time.Since(h.Since)))
		holders = append(holders, []string{
			plainName(h.Node, w.instance), string(h.State), since, string(h.Client),
			describeHeartbeat(h.heartbeat), h.Access.String(),
		})
	}
	for _, pod := range w.Pods {
		pods = append(pods, []string{pod.Name, pod.Node, pod.Phase})
	}
	for _, condition := range w.Health {
		// "Next:" tells of a foreign client, and w.Problems of the MDS.
		if condition.Reason != volume.ForeignClient &&
			(condition.Reason != volume.MDSUnavailable || w.Problems == nil) {
			problems = append(problems, condition.Message)
		}
	}
	out.table(nil, summary)
	out.table([]string{"HOLDER", "STATE", "SINCE", "CLIENT", "HEARTBEAT", "ACCESS"}, holders)
	out.table([]string{"POD", "NODE", "PHASE"}, pods)
	if w.CephFS != nil {
		out.mounts(w.Clients, w.instance)
	} else {
		out.clients(w.Clients, w.instance)
	}
	out.fences(w.Fences, w.instance)
	var keepers []string
	for _, keeper := range w.KeptFor {
		keepers = append(keepers, keeper.String())
	}
	out.list("Deleted data is kept for:", keepers)
	out.list("Problems:", append(problems, w.Problems...))
	out.list("Next:", w.Next)
	return out.String()
}
