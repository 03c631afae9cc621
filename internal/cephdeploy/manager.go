package cephdeploy

import (
	"context"
	"strings"
)

// ManagerID is that of the manager in NewKeyring.
const ManagerID = "x"

// ManagerCommand returns the command line that runs a manager in the foreground. A manager has no store.
func (c Cluster) ManagerCommand(id string) []string {
	return c.command("ceph-mgr", "--id="+id, "--foreground")
}

// Active reports whether that many OSDs are up, and the manager has seen every placement group active.
func (h Host) Active(ctx context.Context, osds int) (bool, error) {
	status, err := query[struct {
		OSDs struct {
			Up int `json:"num_up_osds"`
		} `json:"osdmap"`
		PGs struct {
			Bytes  int64 `json:"bytes_total"`
			States []struct {
				Name string `json:"state_name"`
			} `json:"pgs_by_state"`
		} `json:"pgmap"`
	}](ctx, h, "status")
	active := err == nil && status.OSDs.Up == osds && status.PGs.Bytes > 0
	for _, state := range status.PGs.States {
		active = active && strings.HasPrefix(state.Name, "active")
	}
	return active, err
}
