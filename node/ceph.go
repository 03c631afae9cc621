package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// recordTimeout bounds a change to the record once its caller's deadline no longer does.
	recordTimeout = 20 * time.Second
	// Unstaging and health checks ask Ceph for this long, then go by what the node knows.
	inspectTimeout = 3 * time.Second
)

// cephAccess is an operation's way to its volume in Ceph. It implements staging.Ceph.
type cephAccess struct {
	// ctx is the caller's.
	ctx          context.Context
	client       *ceph.Client
	node, handle string
	secrets      ceph.Secrets
	// remembered is set if the secrets are those of an earlier call.
	remembered bool
}

// inCeph runs work on the volume in Ceph.
func inCeph[T any](ctx context.Context, c *cephAccess, work func(*state.Volume) (T, error)) (T, error) {
	value, err := ceph.Run(ctx, c.client, c.secrets, func(session *ceph.Session) (none T, _ error) {
		v, err := catalog.Open(session, c.handle)
		if err != nil {
			return none, err
		}
		return work(v)
	})
	if c.remembered && errors.Is(err, volume.ErrUnauthenticated) {
		// The Secret was rotated, and only a staging brings the new one.
		// Use the driver's own key, as the plugin also does after a restart.
		c.secrets, c.remembered = nil, false
		return inCeph(ctx, c, work)
	}
	return value, err
}

// detached returns a context that outlasts the caller's.
func (c *cephAccess) detached(timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(c.ctx), timeout)
}

func (c *cephAccess) do(ctx context.Context, work func(fencing.Volume) error) error {
	_, err := inCeph(ctx, c, func(v *state.Volume) (struct{}, error) { return struct{}{}, work(v) })
	return err
}

func (c *cephAccess) WithinDeadline(work func(fencing.Volume) error) error {
	_, err := inCeph(c.ctx, c, func(v *state.Volume) (struct{}, error) {
		for {
			err := work(asNodeHasIt(v))
			if !errors.Is(err, errControllersFence) {
				return struct{}{}, err
			}
			if err := awaitControllersFence(v); err != nil {
				return struct{}{}, err
			}
		}
	})
	return err
}

func (c *cephAccess) Regardless(work func(fencing.Volume) error) error {
	ctx, cancel := c.detached(recordTimeout)
	defer cancel()
	return c.do(ctx, work)
}

func (c *cephAccess) Load() (*record.Record, error) {
	ctx, cancel := c.detached(recordTimeout)
	defer cancel()
	return inCeph(ctx, c, (*state.Volume).Load)
}

// Explain names the cause if a step failed because this node lost the volume meanwhile, or its pool filled up.
// Either shows as any kind of error: of librbd, of a read, of mkfs or of mount.
func (c *cephAccess) Explain(failure error) error {
	cause, err := inCeph(c.ctx, c, func(v *state.Volume) (cause error, _ error) {
		rec, err := v.Load()
		if err != nil {
			return nil, err
		}
		return c.causeOf(failure, rec, v.CheckSpace), nil
	})
	if err != nil || cause == nil {
		return failure
	}
	return fmt.Errorf("%w (its staging here ended with: %s)", cause, failure.Error())
}

// causeOf returns what Ceph has to add to a failure, or nil.
func (c *cephAccess) causeOf(failure error, rec *record.Record, checkSpace func() error) error {
	_, notGranted := rec.GrantOf(c.node, c.handle)
	if errors.Is(notGranted, volume.ErrRefused) && rec.Holder(c.node, c.handle) == nil {
		if _, refused := errors.AsType[registrationRefused](failure); refused {
			return nil // the failure already says that the volume is not published to this node
		}
	}
	if notGranted != nil || !errors.Is(failure, volume.ErrUnavailable) {
		return notGranted
	}
	if err := checkSpace(); errors.Is(err, volume.ErrExhausted) {
		return err
	}
	return nil
}
