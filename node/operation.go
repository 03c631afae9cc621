package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/keys"
	"github.com/palisade-csi/palisade/internal/volume"
)

// causeGrace is how long work that ends at the deadline has to report its own error.
const causeGrace = 30 * time.Millisecond

// operation is one call's turn with a volume on this node.
type operation struct {
	*Service
	// ctx is the caller's. It bounds only the steps that can be given up half way.
	ctx    context.Context
	handle string
	ceph   *cephAccess
	// secret is what the call has brought for an encrypted volume.
	secret keys.Secret
	// attached is nil if the volume is not on this node.
	attached *attachment
	// mounts is set for a health check, which reads the mount table once for all volumes.
	mounts filesystem.Mounts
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
		err := op.run(work)
		op.end() // before the answer, so that the caller's next call finds the secrets that this one brought
		done <- err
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
	secret, sent := keys.SecretIn(sent), sent.ForLogin()
	secrets := s.keys.secretsFor(handle, sent)
	access := &cephAccess{
		ctx: ctx, client: s.config.Ceph, node: s.config.NodeID, handle: handle,
		secrets: secrets, remembered: len(secrets) > 0 && len(sent) == 0,
	}
	return &operation{Service: s, ctx: ctx, handle: handle, ceph: access, secret: secret}
}

func (o *operation) run(work func(*operation) error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	o.step("starting")
	o.attached, err = o.state.load(o.handle)
	if errors.Is(err, errDamagedState) {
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
	if o.attached == nil {
		o.keys.forget(o.handle)
	} else {
		o.keys.keepSecrets(o.handle, o.ceph.secrets)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.steps, o.handle)
}

// hasNoMapping reports whether nothing is left of an earlier staging.
func (o *operation) hasNoMapping() bool { return o.attached == nil || o.attached.Phase == phaseLost }

func (s *Service) stillBusy(handle string) error {
	name := handle
	if a, _ := s.state.load(handle); a != nil {
		name = a.name()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	message := fmt.Sprintf("node %q is still busy with volume %s (%s), and goes on: try again",
		s.config.NodeID, name, s.steps[handle])
	if err := s.heartbeat.Check(); err != nil {
		message += "; its heartbeat fails too: " + err.Error()
	}
	return volume.ErrUnavailable.Errorf("%s", message)
}
