package ceph

import (
	"strings"
	"syscall"
	"time"

	"github.com/ceph/go-ceph/rados"
)

// msgr1Patience is how long a login over msgr1 may take before the key is tried over msgr2 as well.
const msgr1Patience = 2 * time.Second

// connectOrLearnRefusal connects handle, or returns why it cannot.
//
// Over msgr1, a monitor of Ceph 20 often hangs up on a key that it refuses before it has said so. Librados tries
// again until its time is up, and a wrong key looks like monitors that are down. Over msgr2 the refusal arrives.
func (c *conn) connectOrLearnRefusal(handle *rados.Conn) error {
	connected := make(chan error, 1)
	go func() { connected <- handle.Connect() }()
	refused := make(chan error, 1)
	inquiry := time.AfterFunc(msgr1Patience, func() {
		if err := c.refusalOverMsgr2(); err != nil {
			refused <- err
		}
	})
	defer inquiry.Stop()
	select {
	case err := <-connected:
		return err
	case err := <-refused:
		go func() {
			if <-connected == nil {
				handle.Shutdown()
			}
		}()
		return err
	}
}

// refusalOverMsgr2 returns an error only if a monitor refuses the login. Its msgr2 port may well be closed.
func (c *conn) refusalOverMsgr2() error {
	monitors := msgr2Counterparts(c.login.Cluster.Monitors)
	if len(monitors) == 0 {
		return nil
	}
	options := map[string]string{"mon_host": strings.Join(monitors, ","), "client_mount_timeout": "2"}
	handle, err := c.newHandle(control, options)
	if err != nil {
		return nil
	}
	switch err := handle.Connect(); {
	case err == nil:
		handle.Shutdown()
	case ErrnoOf(err) == syscall.EACCES, ErrnoOf(err) == syscall.EPERM:
		return err
	}
	return nil
}

// msgr2Counterparts returns the usual msgr2 address of each monitor that librados calls on the usual msgr1 port.
func msgr2Counterparts(monitors []string) []string {
	var counterparts []string
	for _, monitor := range monitors {
		parts := monitorAddress.FindStringSubmatch(monitor)
		if parts == nil {
			continue // of a vector, librados takes the msgr2 address
		}
		if protocol, host, port := parts[1], parts[2], parts[3]; protocol != "v2:" && (port == "" || port == ":6789") {
			counterparts = append(counterparts, host+":3300")
		}
	}
	return counterparts
}
