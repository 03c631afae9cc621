package cephfs

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	gocephfs "github.com/ceph/go-ceph/cephfs"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Libcephfs waits for ever for an MDS that has died with a command, and nothing can cancel that wait.
// So the commands run in a child process, which is killed when its time is up.

const (
	// InquiryCommand is the subcommand of this program that runs Inquire.
	InquiryCommand = "ask-mds"
	// MDSCaps are what an MDS wants of a client that commands it.
	MDSCaps = "allow *"

	inquiryTimeout = 10 * time.Second
)

// inquiry goes to the child's standard input, and its report comes from the standard output.
type inquiry struct {
	Login   ceph.Login
	Servers []server
	// Epoch is that of the OSD map which each server must have before it lists its sessions, or 0.
	Epoch int64
}

type report struct {
	Sessions []Session
	Kind     volume.Kind
	Error    string
}

func (q inquiry) askInChild(ctx context.Context) ([]Session, error) {
	question, err := json.Marshal(q)
	if err != nil {
		return nil, err
	}
	limited, cancel := context.WithTimeout(ctx, inquiryTimeout)
	defer cancel()
	var stderr strings.Builder
	cmd := exec.CommandContext(limited, "/proc/self/exe", InquiryCommand)
	cmd.Args[0], cmd.Stdin, cmd.Stderr = os.Args[0], bytes.NewReader(question), &stderr
	output, err := cmd.Output()
	var reply report
	switch {
	case json.Unmarshal(output, &reply) == nil: // however the child ended after that
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case limited.Err() != nil:
		return nil, volume.ErrUnavailable.Errorf(`the MDS has not answered in %s: see "ceph fs status", `+
			"and check that client.%s has the caps mds '%s'", inquiryTimeout, q.Login.User, MDSCaps)
	default:
		return nil, volume.ErrUnavailable.Errorf("ask the MDS: %v: %.1000s", err, stderr.String())
	}
	if reply.Error != "" {
		return nil, reply.Kind.Errorf("%s", reply.Error)
	}
	return reply.Sessions, nil
}

// Inquire is the life of that child process.
func Inquire(questions io.Reader, reports io.Writer) error {
	time.AfterFunc(2*inquiryTimeout, func() { syscall.Exit(1) }) // its parent may have died
	var q inquiry
	if err := json.NewDecoder(questions).Decode(&q); err != nil {
		return err
	}
	var reply report
	var err error
	if reply.Sessions, err = q.ask(); err != nil {
		reply = report{Kind: volume.KindOf(err), Error: err.Error()}
	}
	return json.NewEncoder(reports).Encode(reply)
}

func (q inquiry) ask() (all []Session, _ error) {
	conn, err := ceph.DialData(q.Login, map[string]string{"debug_client": "0/0", "client_reconnect_stale": "false"})
	if err != nil {
		return nil, err
	}
	for _, server := range q.Servers {
		if err := q.awaitEpoch(conn, server); err != nil {
			return nil, err
		}
		listing, err := q.tell(conn, server, "session ls")
		if err != nil {
			return nil, err
		}
		sessions, err := parseSessions(listing)
		if err != nil {
			return nil, fmt.Errorf("the sessions of mds.%s: %w", server.Name, err)
		}
		all = append(all, sessions...)
	}
	return all, nil
}

// awaitEpoch only waits: an MDS follows the OSD map by itself, and raises its barrier as it drops a session.
// The command "osdmap barrier" would set whatever it is given, so a late one could lower the barrier.
func (q inquiry) awaitEpoch(conn *ceph.DataConn, of server) error {
	const poll = 250 * time.Millisecond
	for ; q.Epoch != 0; time.Sleep(poll) {
		output, err := q.tell(conn, of, "status")
		if err != nil {
			return err
		}
		var status struct {
			Epoch int64 `json:"osdmap_epoch"`
		}
		if err := json.Unmarshal(output, &status); err != nil || status.Epoch >= q.Epoch {
			return err
		}
	}
	return nil
}

// tell makes a client for each command. An MDS hangs up after its answer, and a second command could get lost in that.
// The clients end with the process.
func (q inquiry) tell(conn *ceph.DataConn, to server, command string) (output []byte, _ error) {
	text, err := json.Marshal(map[string]string{"prefix": command, "format": "json"})
	if err != nil {
		return nil, err
	}
	client, err := gocephfs.CreateFromRados(conn.Rados())
	if err == nil {
		err = client.Init()
	}
	var status string
	if err == nil {
		// By its gid, so that no later server of the same rank or name can answer for it.
		output, status, err = client.MdsCommand(strconv.FormatInt(to.GID, 10), [][]byte{text})
	}
	switch errno := ceph.ErrnoOf(err); {
	case err == nil:
		return output, nil
	case errno == syscall.EPERM, errno == syscall.EACCES:
		return nil, volume.ErrDenied.Errorf("client.%s may not command the MDS, so it cannot fence a CephFS mount: "+
			`it needs the caps mds '%s', which "palisade setup --filesystem" gives`, q.Login.User, MDSCaps)
	}
	return nil, volume.ErrUnavailable.Errorf("ceph tell mds.%s %s: %v: %s", to.Name, command, err, status)
}

// parseSessions fails on any entry that it cannot read, as a session that is passed over would count as gone.
func parseSessions(listing []byte) (sessions []Session, _ error) {
	var listed []struct {
		Inst, State string
		Metadata    struct{ Root, Hostname string } `json:"client_metadata"`
	}
	if err := json.Unmarshal(listing, &listed); err != nil {
		return nil, err
	}
	for _, each := range listed {
		name, text, _ := strings.Cut(each.Inst, " ")
		address, err := entity.ParseAddress(text)
		if err != nil {
			return nil, err
		}
		sessions = append(sessions, Session{
			Address: address, Name: name, Open: each.State == "open",
			Root: each.Metadata.Root, Host: each.Metadata.Hostname,
		})
	}
	return sessions, nil
}
