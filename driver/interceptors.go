package driver

import (
	"context"
	"fmt"
	"log/slog"
	"path"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/kubernetes-csi/csi-lib-utils/protosanitizer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

const (
	defaultTimeout = 2 * time.Minute
	idleAfter      = 3 * time.Second
	maxMargin      = time.Second
)

// logCall writes one line for each call that changes something or fails.
func logCall(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	method, started := path.Base(info.FullMethod), time.Now()
	if slog.Default().Enabled(ctx, slog.LevelDebug) {
		slog.Debug("call", "method", method, "request", protosanitizer.StripSecrets(req).String())
	}
	response, err := next(ctx, req)
	attributes := append([]slog.Attr{slog.String("method", method)}, subjectOf(req)...)
	attributes = append(attributes, slog.Duration("took", time.Since(started).Round(100*time.Microsecond)))
	switch {
	case err != nil:
		failure := status.Convert(err)
		attributes = append(attributes,
			slog.String("code", failure.Code().String()), slog.String("error", failure.Message()))
		slog.LogAttrs(ctx, slog.LevelWarn, "call failed", attributes...)
	case isReadOnly(method):
		slog.LogAttrs(ctx, slog.LevelDebug, "call done", attributes...)
	default:
		slog.LogAttrs(ctx, slog.LevelInfo, "call done", attributes...)
	}
	return response, err
}

// subjectOf picks out what a request is about. The rest may hold secrets.
func subjectOf(req any) []slog.Attr {
	var attributes []slog.Attr
	add := func(key, value string) {
		if value != "" {
			attributes = append(attributes, slog.String(key, fmt.Sprintf("%.256s", value)))
		}
	}
	if named, ok := req.(interface{ GetName() string }); ok {
		add("name", named.GetName())
	}
	if ofVolume, ok := req.(interface{ GetVolumeId() string }); ok {
		add("volume", ofVolume.GetVolumeId())
	}
	if ofSnapshot, ok := req.(interface{ GetSnapshotId() string }); ok {
		add("snapshot", ofSnapshot.GetSnapshotId())
	}
	if ofNode, ok := req.(interface{ GetNodeId() string }); ok {
		add("node", ofNode.GetNodeId())
	}
	return attributes
}

func mapErrors(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	response, err := next(ctx, req)
	if err != nil {
		return nil, statusOf(err)
	}
	return response, nil
}

// shortenDeadline ends a call a little before its deadline, so that the caller gets a cause and not DEADLINE_EXCEEDED.
func shortenDeadline(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	timeout := defaultTimeout
	if deadline, ok := ctx.Deadline(); ok {
		timeout = time.Until(deadline)
		timeout -= min(timeout/5, maxMargin)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return next(ctx, req)
}

func recoverPanic(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (_ any, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return next(ctx, req)
}

// asUnary runs each stream through interceptors as one call that has no request.
func asUnary(interceptors []grpc.UnaryServerInterceptor) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		handler := func(context.Context, any) (any, error) { return nil, next(server, stream) }
		for _, intercept := range slices.Backward(interceptors) {
			inner := handler
			handler = func(ctx context.Context, req any) (any, error) {
				return intercept(ctx, req, &grpc.UnaryServerInfo{Server: server, FullMethod: info.FullMethod}, inner)
			}
		}
		_, err := handler(stream.Context(), &emptypb.Empty{})
		return err
	}
}

// noteIdle calls s.Idle once no call has changed anything for a while.
func (s Server) noteIdle() grpc.UnaryServerInterceptor {
	timer := time.AfterFunc(idleAfter, func() {
		if s.Idle != nil {
			s.Idle()
		}
	})
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if !isReadOnly(path.Base(info.FullMethod)) {
			defer timer.Reset(idleAfter)
		}
		return next(ctx, req)
	}
}

func isReadOnly(method string) bool {
	return method == "Probe" || strings.Contains(method, "Get") || strings.Contains(method, "List")
}
