package cephdeploy

import (
	"context"
	"strconv"
)

// SetPlacementTries sets how often CRUSH draws a host before it gives a copy up. No command does that alone.
// It fails, and changes nothing, if the map changes meanwhile.
func (h Host) SetPlacementTries(ctx context.Context, tries int) error {
	before, err := query[struct {
		Version int `json:"crush_version"`
	}](ctx, h, "osd", "dump")
	if err != nil {
		return err
	}
	crushMap := h.path("crushmap")
	for _, argv := range [][]string{
		h.command("ceph", "osd", "getcrushmap", "-o", crushMap),
		{"crushtool", "-i", crushMap, "--set-choose-total-tries", strconv.Itoa(tries), "-o", crushMap},
		h.command("ceph", "osd", "setcrushmap", strconv.Itoa(before.Version), "-i", crushMap),
	} {
		if _, err := h.Run(ctx, argv...); err != nil {
			return err
		}
	}
	return nil
}
