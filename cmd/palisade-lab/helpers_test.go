package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
	"github.com/palisade-csi/palisade/internal/lab/proc"
)

// shell runs the built palisade-lab in a temporary folder that only root can enter.
type shell struct{ cwd, program string }

func newShell(t *testing.T) shell {
	t.Helper()
	o, err := lab.TestOptions("")
	check(t, err)
	cwd, err := filepath.EvalSymlinks(t.TempDir())
	check(t, err)
	check(t, os.Chmod(cwd, 0o700))
	return shell{cwd: cwd, program: filepath.Join(o.BinDir, "palisade-lab")}
}

func (s shell) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), s.program, args...) // also runs in cleanups
	cmd.Dir, cmd.Env = s.cwd, append(os.Environ(), "TMPDIR="+s.cwd)
	return cmd
}

func (s shell) try(args ...string) (output string, status int) {
	cmd := s.command(args...)
	text, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		return err.Error(), -1
	}
	return string(text), cmd.ProcessState.ExitCode()
}

func (s shell) run(t *testing.T, args ...string) string {
	t.Helper()
	output, status := s.try(args...)
	if status != 0 {
		t.Fatalf("palisade-lab %s: exit status %d\n%s", strings.Join(args, " "), status, output)
	}
	return output
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// traces lists the mounts, loop devices and processes that name something below dir or work there.
// It does not use the code that takes a lab down, so that the two cannot share a blind spot.
func traces(dir string) []string {
	var found []string
	mounts, _ := os.ReadFile("/proc/self/mountinfo")
	for line := range strings.Lines(string(mounts)) {
		if strings.Contains(line, strings.ReplaceAll(dir, " ", `\040`)+"/") {
			found = append(found, "mount "+line)
		}
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if backing, _ := os.ReadFile(loop); bytes.HasPrefix(backing, []byte(dir+"/")) {
			found = append(found, loop)
		}
	}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		cwd, _ := os.Readlink(process + "/cwd")
		args, _ := os.ReadFile(process + "/cmdline")
		if strings.HasPrefix(cwd, dir+"/") || bytes.Contains(args, []byte(dir+"/")) {
			found = append(found, fmt.Sprintf("%s %q", process, args))
		}
	}
	return found
}

func expectNoTraces(t *testing.T, dir string) {
	t.Helper()
	if left := traces(dir); len(left) > 0 {
		t.Fatalf("left behind:\n%s", strings.Join(left, "\n"))
	}
}

func dial(t *testing.T, l *lab.Lab, name string) *grpc.ClientConn {
	t.Helper()
	conn, err := l.Dial(name)
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// volume is in use on a node, which holds a file in it, or its device, open for direct I/O.
type volume struct {
	image  string
	file   *agent.File
	mapper proc.Process
}

// useVolume takes a new volume as far as a pod would, with its mounts below dir. An empty fsType makes it a block volume.
func useVolume(t *testing.T, l *lab.Lab, nodeName, fsType, dir string) volume {
	t.Helper()
	ctx, node := t.Context(), l.Node(nodeName)
	controller, plugin := csi.NewControllerClient(dial(t, l, lab.Controller)), csi.NewNodeClient(dial(t, l, nodeName))
	staging, target := filepath.Join(dir, "staging"), filepath.Join(dir, "target")
	capability := &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}
	path := target
	if fsType != "" {
		capability.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fsType}}
		path = filepath.Join(target, "file")
	}
	before, err := node.Mappers(ctx)
	check(t, errors.Join(err, node.Mkdir(ctx, staging)))
	info, err := plugin.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	check(t, err)
	created, err := controller.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name: filepath.Base(dir), Parameters: map[string]string{"pool": "rbd"},
		CapacityRange: &csi.CapacityRange{RequiredBytes: 320 << 20}, VolumeCapabilities: []*csi.VolumeCapability{capability},
	})
	check(t, err)
	id, attributes := created.GetVolume().GetVolumeId(), created.GetVolume().GetVolumeContext()
	attached, err := controller.ControllerPublishVolume(ctx, &csi.ControllerPublishVolumeRequest{
		VolumeId: id, NodeId: info.GetNodeId(), VolumeCapability: capability, VolumeContext: attributes,
	})
	check(t, err)
	_, err = plugin.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: id, StagingTargetPath: staging,
		VolumeCapability: capability, VolumeContext: attributes, PublishContext: attached.GetPublishContext(),
	})
	check(t, err)
	_, err = plugin.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: id, StagingTargetPath: staging, TargetPath: target,
		VolumeCapability: capability, VolumeContext: attributes, PublishContext: attached.GetPublishContext(),
	})
	check(t, err)
	file, err := node.Open(ctx, path, os.O_RDWR|os.O_CREATE|syscall.O_DIRECT)
	check(t, err)
	mappers, err := node.Mappers(ctx)
	check(t, err)
	mappers = slices.DeleteFunc(mappers, func(p proc.Process) bool { return slices.Contains(before, p) })
	if len(mappers) != 1 {
		t.Fatalf("%s has %d new mappers, want 1", nodeName, len(mappers))
	}
	return volume{image: attributes["imageName"], file: file, mapper: mappers[0]}
}

func (v volume) write(ctx context.Context, text string) error {
	if _, err := v.file.WriteAt(ctx, fmt.Appendf(nil, "%-4096s", text), 0); err != nil {
		return err
	}
	return v.file.Sync(ctx)
}

// hangingWrite starts a write, checks that it does not finish, and returns where its result will arrive.
func (v volume) hangingWrite(t *testing.T, text string) <-chan error {
	t.Helper()
	result := make(chan error, 1)
	go func() { result <- v.write(t.Context(), text) }()
	select {
	case err := <-result:
		t.Fatalf("the write of %q should hang, but returned %v", text, err)
	case <-time.After(500 * time.Millisecond):
	}
	return result
}
