package cephdeploy

import (
	"context"
	"strconv"
)

// OSD names an OSD and the folder of its store.
type OSD struct {
	ID        int
	UUID, Dir string
}

// OSD returns where CreateOSD puts the OSD with that id.
func (c Cluster) OSD(id int) OSD { return OSD{ID: id, Dir: c.path("osd-" + strconv.Itoa(id))} }

// CreateOSD makes an OSD's store in a sparse file of that many bytes. It needs no monitor.
func (h Host) CreateOSD(ctx context.Context, id int, size int64) (OSD, error) {
	osd := h.OSD(id)
	osd.UUID = NewUUID()
	// Without -p, so that an existing store is never made anew.
	if _, err := h.Run(ctx, "mkdir", "-m", "700", osd.Dir); err != nil {
		return osd, err
	}
	return osd, h.FormatOSD(ctx, osd, size)
}

// FormatOSD makes the store on the disk that the link "block" in its folder leads to, or else in a sparse file.
func (h Host) FormatOSD(ctx context.Context, osd OSD, fileSize int64) error {
	_, err := h.Run(ctx, h.osdCommand(osd, "--mkfs", "--no-mon-config",
		"--osd-uuid", osd.UUID, "--bluestore-block-size", strconv.FormatInt(fileSize, 10))...)
	return err
}

// RegisterOSD tells the monitors of an OSD, which can then start.
func (h Host) RegisterOSD(ctx context.Context, osd OSD) error {
	return h.Ceph(ctx, "osd", "new", osd.UUID, strconv.Itoa(osd.ID))
}

// AllocateOSD is RegisterOSD for an OSD that has no id yet. It returns the same id each time.
func (h Host) AllocateOSD(ctx context.Context, uuid string) (int, error) {
	answer, err := query[struct{ OSDID int }](ctx, h, "osd", "new", uuid)
	return answer.OSDID, err
}

// OSDCommand returns the command line that runs an OSD in the foreground.
func (c Cluster) OSDCommand(osd OSD) []string { return c.osdCommand(osd, "--foreground") }

func (c Cluster) osdCommand(osd OSD, args ...string) []string {
	return append(c.command("ceph-osd", "--id="+strconv.Itoa(osd.ID), "--osd-data="+osd.Dir), args...)
}

// ServingOSDs counts the OSDs that are up and in.
func (h Host) ServingOSDs(ctx context.Context) (int, error) {
	osds, err := query[struct {
		Up int `json:"num_up_osds"`
		In int `json:"num_in_osds"`
	}](ctx, h, "osd", "stat")
	return min(osds.Up, osds.In), err
}

// OSDUpSince returns the map epoch since which an OSD has been up, or 0 if it is down.
func (h Host) OSDUpSince(ctx context.Context, id int) (int, error) {
	osd, err := query[struct {
		Up    int `json:"up"`
		Since int `json:"up_from"`
	}](ctx, h, "osd", "info", "osd."+strconv.Itoa(id))
	return osd.Up * osd.Since, err
}
