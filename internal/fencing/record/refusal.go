package record

import (
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// InUse is the refusal that names a holder and the way out.
func (r *Record) InUse(holder Holder, beat Heartbeat) error {
	return volume.ErrRefused.Errorf(`volume %s is still being used by node %q (%s): `+
		`stop its pod there, or fence it with "%s"`,
		r.Spec, holder.Node, holder.Describe(beat), ReleaseCommand(r.Spec.Image, holder.Node, len(r.Holders)))
}

// ReleaseCommand returns the command that fences one of an image's holders, and none of the others.
func ReleaseCommand(image, node string, holders int) string {
	if holders > 1 {
		return fmt.Sprintf("palisade release %s --node %s", Argument(image), node)
	}
	return "palisade release " + Argument(image)
}

var plainArgument = regexp.MustCompile(`^[A-Za-z0-9_./:-]+$`)

// Argument quotes a volume's name for a shell where that is needed, as for the folder of a static PV.
func Argument(name string) string {
	if plainArgument.MatchString(name) {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}

// Describe says since when the holder has the volume, with which client, and how alive its node is.
func (h Holder) Describe(beat Heartbeat) string {
	client, heartbeat := "no client", "no heartbeat"
	if h.Client != nil {
		client = "client " + string(h.Client.Address)
	}
	if beat.Known {
		heartbeat = fmt.Sprintf("heartbeat %s ago", beat.Age.Round(time.Second))
	}
	return fmt.Sprintf("since %s, %s, %s", h.Since.UTC().Format(time.RFC3339), client, heartbeat)
}

// InForeignUse is the refusal that names a client which is not Palisade's.
func (r *Record) InForeignUse(user entity.User) error {
	return volume.ErrRefused.Errorf(`volume %s is still being used by %s, which is not Palisade's: `+
		`unmap or unlock it on host %s, or fence it with "palisade release %s --client %s"`,
		r.Spec, user, user.Address.Host(), r.Spec.Image, user.Address)
}

func (r *Record) notGranted(node string, holder *Holder) error {
	if holder != nil {
		return volume.ErrRefused.Errorf("volume %s was taken from node %q (%s)%s: "+
			"the node can have it again once it has been unpublished there, so delete the pod that uses it",
			r.Spec, node, holder.Reason, r.heldBy())
	}
	return volume.ErrRefused.Errorf("volume %s is not published to node %q%s: "+
		"ControllerPublishVolume must grant it first, so delete the pod to have it attached again",
		r.Spec, node, r.heldBy())
}

func (r *Record) takenWhileStaging() error {
	return volume.ErrRefused.Errorf("volume %s was taken from this node while it was being staged%s",
		r.Spec, r.heldBy())
}

func (r *Record) heldBy() string {
	var nodes []string
	for _, holder := range r.Holders {
		if holder.State == Granted {
			nodes = append(nodes, fmt.Sprintf("%q", holder.Node))
		}
	}
	if len(nodes) == 0 {
		return ""
	}
	return " and is still being used by node " + strings.Join(nodes, ", ")
}
