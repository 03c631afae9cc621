package driver

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/volume"
)

// captureLog returns what reads the log so far.
func captureLog(t *testing.T, level slog.Level) func() string {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	before := slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(file, &slog.HandlerOptions{Level: level})))
	t.Cleanup(func() {
		slog.SetDefault(before)
		_ = file.Close()
	})
	return func() string {
		text, err := os.ReadFile(file.Name())
		must(t, err)
		return string(text)
	}
}

const secretKey = "the-secret-key"

// calls send a secret with each kind of call.
var calls = map[string]func(context.Context, *grpc.ClientConn) error{
	"DeleteVolume": func(ctx context.Context, conn *grpc.ClientConn) error {
		request := &csi.DeleteVolumeRequest{VolumeId: "volume-1", Secrets: map[string]string{"userKey": secretKey}}
		_, err := csi.NewControllerClient(conn).DeleteVolume(ctx, request)
		return err
	},
	"GetMetadataAllocated": func(ctx context.Context, conn *grpc.ClientConn) error {
		request := &csi.GetMetadataAllocatedRequest{Secrets: map[string]string{"userKey": secretKey}}
		stream, err := csi.NewSnapshotMetadataClient(conn).GetMetadataAllocated(ctx, request)
		if err == nil {
			_, err = stream.Recv()
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	},
}

func TestEachOutcomeHasItsCodeAndLogsNoSecret(t *testing.T) {
	for want, handle := range map[codes.Code]func(context.Context) error{
		codes.OK:                 func(context.Context) error { return nil },
		codes.FailedPrecondition: func(context.Context) error { return volume.ErrRefused.Errorf("it is in use") },
		codes.Internal:           func(context.Context) error { panic("a bug") },
	} {
		for method, call := range calls {
			t.Run(method+" "+want.String(), func(t *testing.T) {
				log := captureLog(t, slog.LevelDebug)
				var seenOutside atomic.Uint32
				outer := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					response, err := next(ctx, req)
					seenOutside.Store(uint32(status.Code(err)))
					return response, err
				}
				socket := serve(t, Server{Controller: fakeController{handle: handle}, Interceptors: []grpc.UnaryServerInterceptor{outer}})

				if err := call(t.Context(), dial(t, socket)); status.Code(err) != want {
					t.Errorf("got %v", err)
				}
				if got := codes.Code(seenOutside.Load()); got != want {
					t.Errorf("the caller's interceptor saw %s", got)
				}
				if text := log(); !strings.Contains(text, "method="+method) || strings.Contains(text, secretKey) {
					t.Errorf("the log must have the call and not its secret:\n%s", text)
				}
				must(t, probe(t.Context(), socket))
			})
		}
	}
}

func TestACallThatOnlyReadsIsNotLoggedByDefault(t *testing.T) {
	log := captureLog(t, slog.LevelInfo)
	conn := dial(t, serve(t, Server{Controller: fakeController{handle: func(context.Context) error { return nil }}}))
	for _, call := range calls {
		must(t, call(t.Context(), conn))
	}
	if text := log(); strings.Count(text, "call done") != 1 || !strings.Contains(text, "method=DeleteVolume volume=volume-1") {
		t.Errorf("got:\n%s", text)
	}
}

func TestAHandlerEndsBeforeItsCallerGivesUp(t *testing.T) {
	for given, want := range map[time.Duration]time.Duration{
		0: 2 * time.Minute, time.Second: 800 * time.Millisecond, time.Hour: time.Hour - time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx := t.Context()
			if given > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, given)
				defer cancel()
			}
			_, _ = shortenDeadline(ctx, nil, nil, func(ctx context.Context, _ any) (any, error) {
				if deadline, _ := ctx.Deadline(); time.Until(deadline) != want {
					t.Errorf("of %s, the handler has %s, want %s", given, time.Until(deadline), want)
				}
				return nil, nil
			})
		})
	}
}

func TestIdleFollowsABurstOfChangesAndNoProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var idle atomic.Int32
		intercept := Server{Idle: func() { idle.Add(1) }}.noteIdle()
		burst := func(method string, want int32) {
			t.Helper()
			for range 5 {
				info := &grpc.UnaryServerInfo{FullMethod: method}
				_, _ = intercept(t.Context(), nil, info, func(context.Context, any) (any, error) { return nil, nil })
				time.Sleep(idleAfter / 2)
			}
			time.Sleep(time.Minute)
			if got := idle.Load(); got != want {
				t.Errorf("after %s: idle %d times, want %d", method, got, want)
			}
		}
		burst("/csi.v1.Node/NodeStageVolume", 1)
		burst("/csi.v1.Identity/Probe", 1)
		burst("/csi.v1.Node/NodeUnstageVolume", 2)
	})
}
