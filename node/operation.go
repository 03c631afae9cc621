package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"runtime/debug"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

const (
	// recordTimeout bounds a change to the record once its caller's deadline no longer does.
	recordTimeout = 20 * time.Second
	// Work that ends with the deadline gets this long to report its own cause.
	causeGrace = 30 * time.Millisecond
)

// operation is one call's turn with a volume on this node.
type operation struct {
	*Service
	// ctx is the caller's. It bounds only the steps that can be given up half way.
	ctx     context.Context
	handle  string
	secrets ceph.Secrets
	// remembered is set if the secrets are those of an earlier call.
	remembered bool
	// attached is nil if the volume is not on this node.
	attached *attachment
}

// operate runs work once no other is running for the volume. If the caller's
// time runs out, work goes on and keeps the volume, so a retry finds it done.
func (s *Service) operate(ctx context.Context, handle string, secrets ceph.Secrets, work func(*operation) error) error {
	unlock, err := s.locks.Lock(ctx, handle)
	if err != nil {
		return s.stillBusy(handle)
	}
	done := make(chan error, 1)
	go func() {
		defer unlock()
		op := s.newOperation(ctx, handle, secrets)
		defer op.end()
		done <- op.run(work)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(causeGrace):
		return s.stillBusy(handle)
	}
}

func (s *Service) newOperation(ctx context.Context, handle string, sent ceph.Secrets) *operation {
	secrets := s.secretsFor(handle, sent)
	return &operation{Service: s, ctx: ctx, handle: handle, secrets: secrets, remembered: len(secrets) > 0 && len(sent) == 0}
}

func (o *operation) run(work func(*operation) error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	o.step("starting")
	if o.attached, err = o.state.load(o.handle); errors.Is(err, errDamagedState) {
		slog.Warn("going on as if the volume's state was lost", "volume", o.handle, "error", err)
	} else if err != nil {
		return err
	}
	return work(o)
}

func (o *operation) step(doing string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.steps[o.handle] = doing
}

func (o *operation) end() {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.steps, o.handle)
	if o.Service.secrets[o.handle] = o.secrets; o.attached == nil {
		delete(o.Service.secrets, o.handle)
		delete(o.logins, o.handle)
	}
}

func (s *Service) stillBusy(handle string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	message := fmt.Sprintf("node %q is still busy with volume %s (%s), and goes on: try again", s.config.NodeID, handle, s.steps[handle])
	if err := s.heart.Check(); err != nil {
		message += "; its heartbeat fails too: " + err.Error()
	}
	return volume.ErrUnavailable.Errorf("%s", message)
}

// secretsFor returns those that were sent, or else those that the volume was staged with.
func (s *Service) secretsFor(handle string, sent ceph.Secrets) ceph.Secrets {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(sent) > 0 {
		return sent
	}
	return s.secrets[handle]
}

// inCeph runs work on the volume in Ceph.
func inCeph[T any](ctx context.Context, o *operation, work func(*state.Volume) (T, error)) (T, error) {
	value, err := ceph.Run(ctx, o.config.Ceph, o.secrets, func(session *ceph.Session) (none T, _ error) {
		v, err := catalog.Open(session, o.handle)
		if err != nil {
			return none, err
		}
		return work(v)
	})
	if o.remembered && errors.Is(err, volume.ErrUnauthenticated) {
		// The Secret was rotated, and only a staging brings the new one. After a restart the plugin uses its own key too.
		o.secrets, o.remembered = nil, false
		return inCeph(ctx, o, work)
	}
	return value, err
}

// record changes the volume's record, whether or not the caller still waits.
func (o *operation) rec(change func(*state.Volume) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(o.ctx), recordTimeout)
	defer cancel()
	_, err := inCeph(ctx, o, func(v *state.Volume) (struct{}, error) { return struct{}{}, change(v) })
	return err
}

// reload reads the volume's record, whether or not the caller still waits.
func (o *operation) reload() (*record.Record, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(o.ctx), recordTimeout)
	defer cancel()
	return inCeph(ctx, o, (*state.Volume).Load)
}

// standing is what Ceph and the node say about a mapping.
type standing struct {
	rec *record.Record
	// broken says why the mapping can no longer be used, or is nil.
	broken error
}

var errRevoked = fmt.Errorf("the volume was taken from this node: %w", datapath.ErrFenced)

// inspect reads the record, and checks the node's mapping against it, if there is one.
func (o *operation) inspect(ctx context.Context) (standing, error) {
	var address entity.Address
	var broken error
	if a := o.attached; a != nil && a.Device != "" {
		address, broken = a.Address, o.mapperOf(a).Check(a.Mapping, a.Device)
	}
	found, err := inCeph(ctx, o, func(v *state.Volume) (standing, error) {
		rec, err := v.Load()
		switch {
		case err != nil || address == "":
			return standing{rec: rec}, err
		case !rec.Registered(address):
			return standing{rec: rec, broken: errRevoked}, nil
		}
		// Ceph itself blocklists a lock holder whose watch has lapsed.
		listing, err := v.BlocklistStatus(address)
		if listing != record.Unlisted {
			return standing{rec: rec, broken: datapath.ErrFenced}, nil
		}
		return standing{rec: rec}, err
	})
	if errors.Is(err, volume.ErrNotFound) && address != "" {
		found.broken = errRevoked
	}
	if found.broken == nil {
		found.broken = broken
	}
	return found, err
}

// checkPath refuses a path that is empty or relative, and returns it clean.
func checkPath(field, path string) (string, error) {
	if err := csiconv.Required(field, path); err != nil {
		return "", err
	}
	if clean := filepath.Clean(path); filepath.IsAbs(clean) && clean != "/" && !strings.ContainsRune(clean, 0) {
		return clean, nil
	}
	return "", volume.ErrInvalid.Errorf("%s is %.256q: allowed is an absolute path below /", field, path)
}
