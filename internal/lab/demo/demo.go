// Package demo tells Palisade's story on a lab: a node hangs with a volume in use, and is fenced.
// Each line that it prints is the result of a real call, and it fails if a result is not the promised one.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
)

const (
	firstText  = "order 1, from node-1"
	staleText  = "order 2, from node-1"
	secondText = "order 2, from node-2"
)

type story struct {
	*cluster

	out       io.Writer
	old, next *pod
	// lateWrite delivers the result of the write that node-1 began as it hung.
	lateWrite chan error
}

// Run starts a lab in a temporary folder, tells the story and cleans up, also when ctx ends early.
func Run(ctx context.Context, out io.Writer) (err error) {
	began := time.Now()
	// Not /tmp by default, which may be in memory.
	dir, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "palisade-demo-")
	if err != nil {
		return err
	}
	s := &story{out: out, lateWrite: make(chan error, 1)}
	defer func(ctx context.Context) { err = s.finish(ctx, dir, began, err) }(ctx)

	s.heading("Starting a real Ceph, a controller and two nodes")
	l, err := lab.Up(ctx, lab.Options{Dir: dir, Nodes: 2, DownOnExit: true, Progress: func(step string) { s.say("%s", step) }})
	if err != nil {
		return err
	}
	s.say("ready in %s", since(began))

	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	if s.cluster, err = connect(l); err != nil {
		return err
	}
	defer s.disconnect()
	return s.tell(ctx)
}

func (s *story) tell(ctx context.Context) (err error) {
	if s.old, err = s.newPod(ctx, "node-1"); err != nil {
		return err
	}
	if s.next, err = s.newPod(ctx, "node-2"); err != nil {
		return err
	}
	for i, scene := range []struct {
		title string
		play  func(context.Context) error
	}{
		{"node-1 takes a new volume and writes to it", s.firstWriter},
		{"node-2 asks for the same volume", s.refusal},
		{"node-1 hangs in the middle of a write, and is fenced", s.fence},
		{"node-2 takes over", s.takeover},
		{"node-1 wakes up, and believes that the volume is still its own", s.awakening},
	} {
		s.heading(fmt.Sprintf("%d. %s", i+1, scene.title))
		if err := scene.play(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *story) firstWriter(ctx context.Context) error {
	if err := s.createVolume(ctx); err != nil {
		return err
	}
	s.say("created %s/%s (1 GiB, ext4, ReadWriteOnce)", s.volume.GetVolumeContext()["pool"], s.volume.GetVolumeContext()["imageName"])
	if err := s.start(ctx, s.old); err != nil {
		return err
	}
	return s.write(ctx, s.old, firstText)
}

func (s *story) refusal(ctx context.Context) error {
	began := time.Now()
	_, err := s.attach(ctx, s.next)
	if status.Code(err) != codes.FailedPrecondition {
		return errors.Join(errors.New("node-2 should have been refused"), err)
	}
	s.say("refused in %s: %s", since(began), status.Convert(err).Message())
	return nil
}

func (s *story) fence(ctx context.Context) error {
	if err := s.lab.Fault(ctx, lab.Freeze, s.old.node.Name); err != nil {
		return err
	}
	go func() { s.lateWrite <- s.old.write(ctx, staleText) }()
	select {
	case err := <-s.lateWrite:
		return errors.Join(errors.New("node-1's write should have hung"), err)
	case <-time.After(time.Second):
		s.say("node-1 is frozen, and its write of %q hangs", staleText)
	}

	began := time.Now()
	_, err := s.controller.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{VolumeId: s.volume.GetVolumeId(), NodeId: s.old.nodeID})
	if err != nil {
		return fmt.Errorf("detach the volume from node-1: %w", err)
	}
	s.say("the controller detached the volume in %s, with no help from node-1", since(began))

	blocklist, err := s.lab.Output(ctx, "ceph", "osd", "blocklist", "ls")
	if err != nil {
		return err
	}
	for entry := range strings.Lines(blocklist) {
		if client, expiry, _ := strings.Cut(strings.TrimSpace(entry), " "); strings.HasPrefix(client, s.lab.Address(s.old.node.Name).String()+":") {
			day, _, _ := strings.Cut(expiry, "T")
			s.say("Ceph now blocks that one mapping, client %s, until %s", client, day)
			return nil
		}
	}
	return fmt.Errorf("node-1's client should be on Ceph's blocklist, which holds %q", blocklist)
}

func (s *story) takeover(ctx context.Context) error {
	began := time.Now()
	if err := s.start(ctx, s.next); err != nil {
		return err
	}
	s.say("attached and mounted in %s", since(began))
	if err := s.expect(ctx, s.next, "reads", firstText); err != nil {
		return err
	}
	return s.write(ctx, s.next, secondText)
}

func (s *story) awakening(ctx context.Context) error {
	if err := s.lab.Fault(ctx, lab.Thaw, s.old.node.Name); err != nil {
		return err
	}
	var errno syscall.Errno
	if err := <-s.lateWrite; !errors.As(err, &errno) || ctx.Err() != nil {
		return errors.Join(errors.New("node-1's late write should have been refused"), err)
	}
	s.say("node-1's write of %q fails: %v", staleText, errno)
	return s.expect(ctx, s.next, "still reads", secondText)
}

func (s *story) write(ctx context.Context, p *pod, text string) error {
	if err := p.write(ctx, text); err != nil {
		return err
	}
	s.say("%s writes %q and fsyncs it", p.node.Name, text)
	return nil
}

func (s *story) expect(ctx context.Context, p *pod, verb, want string) error {
	got, err := p.read(ctx)
	if err != nil {
		return err
	}
	s.say("%s %s %q", p.node.Name, verb, got)
	if got != want {
		return fmt.Errorf("%s should have read %q", p.node.Name, want)
	}
	return nil
}

// finish keeps the folder only where its logs can explain a failure.
func (s *story) finish(ctx context.Context, dir string, began time.Time, failure error) error {
	if os.Remove(dir) == nil { // empty: the lab never started
		return cmp.Or(ctx.Err(), failure)
	}
	s.heading("Cleaning up")
	if err := lab.Down(ctx, dir); err != nil {
		return errors.Join(failure, err)
	}
	switch {
	case ctx.Err() != nil:
		return errors.Join(ctx.Err(), os.RemoveAll(dir))
	case failure != nil:
		return fmt.Errorf("%w\nthe logs are in %s/logs", failure, dir)
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	s.say("done in %s: one writer at a time, and nothing that was fsynced was lost", since(began))
	return nil
}

func (s *story) heading(title string) { _, _ = fmt.Fprintf(s.out, "\n%s\n", title) }

func (s *story) say(format string, args ...any) {
	_, _ = fmt.Fprintf(s.out, "   "+format+"\n", args...)
}

func since(began time.Time) string {
	elapsed := time.Since(began)
	if elapsed < time.Second {
		return fmt.Sprintf("%d ms", elapsed.Milliseconds())
	}
	return fmt.Sprintf("%.1f s", elapsed.Seconds())
}
