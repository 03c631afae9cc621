package ceph

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

// command is a monitor command. Only the fields that are set are sent.
type command struct {
	Prefix    string      `json:"prefix"`
	Format    string      `json:"format,omitempty"`
	Detail    string      `json:"detail,omitempty"`
	Operation string      `json:"blocklistop,omitempty"`
	Address   string      `json:"addr,omitempty"`
	Expire    json.Number `json:"expire,omitempty"`

	Pool   string   `json:"pool,omitempty"`
	Entity string   `json:"entity,omitempty"`
	Caps   []string `json:"caps,omitempty"`

	KeyType string `json:"key_type,omitempty"`

	IDs []string `json:"ids,omitempty"`
	Who string   `json:"who,omitempty"`
	MDS string   `json:"role_or_gid,omitempty"`
}

func (l *Link) command(cmd command) (output []byte, err error) {
	request, err := json.Marshal(cmd)
	if err != nil {
		return nil, err
	}
	var status string
	err = l.Call(strings.TrimSpace("ceph "+cmd.Prefix+" "+cmd.Operation+" "+cmd.Address), func() (err error) {
		output, status, err = l.rados.MonCommand(request)
		return err
	})
	if err != nil && status != "" {
		err = fmt.Errorf("%w; the monitor says: %w", err, monitorStatus(status))
	}
	return output, err
}

// ErrInsecureKey is in the error of a monitor that will not create a key of type aes.
var ErrInsecureKey = errors.New("the monitors do not create insecure keys")

// monitorStatus is the text with which a monitor refuses a command.
type monitorStatus string

func (s monitorStatus) Error() string { return string(s) }

// Is has to read the text: the errno for an insecure key is EINVAL, the same as for caps that do not parse.
func (s monitorStatus) Is(target error) bool {
	return target == ErrInsecureKey && strings.Contains(string(s), "insecure key")
}

// query runs a command and decodes its output.
func query[T any](l *Link, cmd command) (reply T, err error) {
	cmd.Format = "json"
	output, err := l.command(cmd)
	if err != nil {
		return reply, err
	}
	if reply, err = decodeReply[T](output); err != nil {
		return reply, fmt.Errorf("the output of ceph %s: %w", cmd.Prefix, err)
	}
	return reply, nil
}

// Query runs a monitor command that takes no arguments, and decodes its output.
func Query[T any](l *Link, prefix string) (T, error) { return query[T](l, command{Prefix: prefix}) }

// OSDMapEpoch returns the monitors' newest epoch of the OSD map, which holds the blocklist.
func (l *Link) OSDMapEpoch() (int64, error) {
	osdMap, err := Query[struct{ Epoch int64 }](l, "osd stat")
	if err == nil && osdMap.Epoch == 0 {
		err = volume.ErrRefused.Errorf(`"ceph osd stat" shows no epoch`)
	}
	return osdMap.Epoch, err
}

// Monitors are the addresses in the monitor map, by protocol.
type Monitors struct{ V1, V2 []string }

// Monitors reads the monitor map. The kernel needs it: it resolves no names and speaks one protocol at a time.
func (l *Link) Monitors() (Monitors, error) {
	type address struct{ Type, Addr string }
	monitorMap, err := query[struct {
		Mons []struct {
			Addresses struct{ Addrvec []address } `json:"public_addrs"`
		}
	}](l, command{Prefix: "mon dump"})
	var monitors Monitors
	for _, monitor := range monitorMap.Mons {
		for _, address := range monitor.Addresses.Addrvec {
			if address.Type == "v2" {
				monitors.V2 = append(monitors.V2, address.Addr)
			} else {
				monitors.V1 = append(monitors.V1, address.Addr)
			}
		}
	}
	return monitors, err
}

// OSDsWithoutMsgr2 lists the running OSDs that speak only msgr1, which has no encryption.
func (l *Link) OSDsWithoutMsgr2() ([]int, error) {
	type address struct{ Type string }
	osdMap, err := query[struct {
		OSDs []struct {
			OSD, Up   int
			Addresses struct{ Addrvec []address } `json:"public_addrs"`
		}
	}](l, command{Prefix: "osd dump"})
	var osds []int
	for _, osd := range osdMap.OSDs {
		if osd.Up != 0 && !slices.Contains(osd.Addresses.Addrvec, address{Type: "v2"}) {
			osds = append(osds, osd.OSD)
		}
	}
	return osds, err
}
