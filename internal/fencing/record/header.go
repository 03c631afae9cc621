package record

import "github.com/palisade-csi/palisade/internal/volume"

// The first writer of an encrypted volume gives it its LUKS header, even where many nodes may write. Two headers would
// have two keys. So until the volume is used it has one client at a time.

func (r *Record) lacksHeader() bool { return r.Spec.Encrypted() && r.Content != volume.Used }

// checkNoOtherFormatter refuses a ticket while another client may be writing the header.
func (r *Record) checkNoOtherFormatter() error {
	other := r.find(func(h Holder) bool { return h.Client != nil })
	if other == nil || !r.lacksHeader() {
		return nil
	}
	return volume.ErrBusy.Errorf(`node %q is writing the LUKS header of volume %s: `+
		`try again, or if that node is dead, fence it with "palisade release %s --node %s"`,
		other.Node, r.Spec, r.Spec.Image, other.Node)
}

// voidOtherTickets keeps the other holders from registering the clients that they are making now.
// Those may have an OSD map from before this holder's fence.
func (r *Record) voidOtherTickets(holder *Holder) {
	for i := range r.Holders {
		if other := &r.Holders[i]; other != holder && other.Client == nil {
			other.Retired++
		}
	}
}
