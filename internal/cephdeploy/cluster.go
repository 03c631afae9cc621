// Package cephdeploy makes and extends a Ceph cluster with Ceph's own programs: its keys, daemons, pools and filesystem.
// The caller decides where those programs run, and keeps the daemons running.
package cephdeploy

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
)

// Cluster describes a Ceph cluster.
type Cluster struct {
	FSID     string
	Monitors []Monitor
	// Msgr2Only leaves out the first protocol, and its port 6789.
	Msgr2Only bool
	// Replicas is the size of every pool. A pool serves while it has half of its copies, rounded up.
	Replicas int
	// OneHost says that all OSDs share a host, so each copy goes to another OSD instead of another host.
	OneHost bool
	// AllowAES lets keys of the type AES log in to a Ceph whose default is AES256K.
	AllowAES bool

	// Conf and Keyring are the files in which the caller has stored Config and the keyring.
	// Dir holds the daemons' data. All are named as the daemons see them.
	Conf, Keyring, Dir string
}

// Runner runs a program to its end and returns its standard output. An error should quote its standard error.
type Runner func(ctx context.Context, argv ...string) (string, error)

// Host is a machine of the cluster. Its Runner must reach the cluster's files and network.
type Host struct {
	Cluster

	Address netip.Addr
	Run     Runner
}

// command returns the command line of one of Ceph's programs.
func (c Cluster) command(program string, args ...string) []string {
	return append([]string{program, "--conf=" + c.Conf}, args...)
}

// asAdmin runs ceph, rbd or rados as client.admin.
func (h Host) asAdmin(ctx context.Context, program string, args ...string) (string, error) {
	return h.Run(ctx, h.command(program, args...)...)
}

// Ceph runs a ceph command as client.admin.
func (h Host) Ceph(ctx context.Context, args ...string) error {
	_, err := h.asAdmin(ctx, "ceph", args...)
	return err
}

// query runs a ceph command and decodes its answer.
func query[T any](ctx context.Context, h Host, args ...string) (T, error) {
	var answer T
	text, err := h.asAdmin(ctx, "ceph", append(args, "--format=json")...)
	if err != nil {
		return answer, err
	}
	if err := json.Unmarshal([]byte(text), &answer); err != nil {
		return answer, fmt.Errorf("read the answer to ceph %s: %w", strings.Join(args, " "), err)
	}
	return answer, nil
}

func (c Cluster) path(name string) string { return filepath.Join(c.Dir, name) }

// NewUUID returns a random UUID, such as a cluster's FSID.
func NewUUID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // never fails
	b[6], b[8] = b[6]&0x0f|0x40, b[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}
