package ceph

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/volume"
)

// Blocklisted is the errno that Ceph answers a blocklisted client with.
const Blocklisted = syscall.ESHUTDOWN

// ErrCannotConnect is in the error of a connect that failed for another reason than silence or the key.
var ErrCannotConnect = errors.New("cannot connect")

type coded interface {
	error
	ErrorCode() int
}

// ErrnoOf digs the errno out of a go-ceph error, or returns 0.
func ErrnoOf(err error) syscall.Errno {
	if operation, ok := errors.AsType[rados.OperationError](err); ok { // it has no Unwrap
		err = operation.OpError
		for _, step := range operation.StepErrors {
			if err == nil {
				err = step
			}
		}
	}
	if cephErr, ok := errors.AsType[coded](err); ok {
		return syscall.Errno(max(cephErr.ErrorCode(), -cephErr.ErrorCode()))
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	return errno
}

// Result turns the return value of a C call into an error.
func Result[T ~int | ~int32 | ~int64](code T) error {
	if code < 0 {
		return syscall.Errno(-code)
	}
	return nil
}

// explain gives a go-ceph error its context and kind, and retires a connection
// that is of no more use. What it returns matches its errno in errors.Is.
// ENOENT gets no kind: only the caller knows whether the missing object is the volume.
func (c *conn) explain(err error, doing string) error {
	if err == nil {
		return nil
	}
	errno := ErrnoOf(err)
	switch errno {
	case 0:
		return fmt.Errorf("%s: %w", doing, err)
	case Blocklisted:
		c.blocklisted.Store(true)
		return volume.ErrUnavailable.Errorf("%s: Ceph has blocklisted this connection, %s (%w)",
			doing, c.address, errno)
	case syscall.ETIMEDOUT, syscall.ENOTCONN, syscall.ENXIO:
		c.suspect.Store(true)
		return volume.ErrUnavailable.Errorf("%s: no answer from %s: %w", doing, c.login.Cluster, errno)
	case syscall.EPERM, syscall.EACCES:
		c.suspect.Store(true) // caps are fixed at login, so mended ones need a new connection
		return volume.ErrDenied.Errorf("%s: Ceph refuses client.%s (%w): it needs %s",
			doing, c.login.User, errno, c.neededCaps())
	case syscall.EDQUOT, syscall.ENOSPC:
		return volume.ErrExhausted.Errorf("%s: the pool is full or at its quota: %w", doing, errno)
	case syscall.ENOSYS:
		return volume.ErrRefused.Errorf("%s: librbd lacks a plugin that rbd_plugins names, "+
			`or a feature of the image (%w): see "rbd config pool list" and "rbd info"`, doing, errno)
	default:
		return fmt.Errorf("%s: %w", doing, errno)
	}
}

func (c *conn) neededCaps() string {
	switch c.use {
	case filesystem:
		return fmt.Sprintf("for CephFS the caps mon 'allow r', and osd 'allow rw' for the namespace %s "+
			`of the metadata pool, which "palisade setup --filesystem" gives`, c.login.Cluster.CephFS.Namespace())
	case manager:
		return `the caps mgr 'allow rw', which "palisade setup --filesystem" gives`
	default:
		return "the caps mon 'profile rbd' and osd 'profile rbd' for this pool"
	}
}

// explainConnect names the cause of a failed connect, whose errnos mean something else than those of other calls.
func (c *conn) explainConnect(err error) error {
	cluster := c.login.Cluster
	switch errno := ErrnoOf(err); errno {
	case syscall.EACCES, syscall.EPERM:
		// The monitors give one answer for all of these.
		return volume.ErrUnauthenticated.Errorf("connect to Ceph: Ceph refuses client.%s at login (%w): "+
			"the key is wrong, the user does not exist or has no mon caps, "+
			`or the cluster does not allow the key type %s (see auth_allowed_ciphers in "ceph mon dump")`,
			c.login.User, errno, c.login.Key.Type())
	case syscall.ENOENT, syscall.EINVAL:
		// The key has been checked, which leaves the monitors.
		cause := "librados does not take the monitors' addresses"
		if slices.ContainsFunc(cluster.Monitors, hostName.MatchString) {
			cause = "check that the monitors' names resolve"
		}
		return unavailable("%w to %s (%s): %s", ErrCannotConnect, cluster, errno, cause)
	case syscall.EOPNOTSUPP:
		return unavailable("%w to %s (%s): it offers no login or connection mode that librados accepts: "+
			"see its auth_client_required and ms_mon_service_mode", ErrCannotConnect, cluster, errno)
	case 0, Blocklisted, syscall.ETIMEDOUT, syscall.ENOTCONN, syscall.ENXIO:
		return c.explain(err, "connect to Ceph")
	default:
		return unavailable("%w to %s: %s", ErrCannotConnect, cluster, errno)
	}
}

// hostName matches a monitor that is given by name, and no IP address.
var hostName = regexp.MustCompile(`^(v[12]:)?[0-9.-]*[A-Za-z][A-Za-z0-9.-]*(:[0-9]+)?(/0)?$`)

func (c Cluster) String() string {
	return fmt.Sprintf("Ceph cluster %q (monitors %s)", c.ID, strings.Join(c.Monitors, ", "))
}
