package demo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
)

// cluster makes the calls that Kubernetes would, for one volume.
type cluster struct {
	lab        *lab.Lab
	conns      []*grpc.ClientConn
	controller csi.ControllerClient
	volume     *csi.Volume
}

// pod keeps one record in a file on the volume. It bypasses the page cache, so what it reads is what Ceph holds.
type pod struct {
	node   *lab.Node
	nodeID string
	plugin csi.NodeClient
	file   *agent.File
}

const recordSize = 4096

func readWriteOnce() *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: "ext4"}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
	}
}

func connect(l *lab.Lab) (*cluster, error) {
	conn, err := l.Dial(lab.Controller)
	if err != nil {
		return nil, err
	}
	return &cluster{lab: l, conns: []*grpc.ClientConn{conn}, controller: csi.NewControllerClient(conn)}, nil
}

func (c *cluster) disconnect() {
	for _, conn := range c.conns {
		_ = conn.Close()
	}
}

func (c *cluster) newPod(ctx context.Context, node string) (*pod, error) {
	conn, err := c.lab.Dial(node)
	if err != nil {
		return nil, err
	}
	c.conns = append(c.conns, conn)
	plugin := csi.NewNodeClient(conn)
	info, err := plugin.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	if err != nil {
		return nil, fmt.Errorf("ask %s for its id: %w", node, err)
	}
	return &pod{node: c.lab.Node(node), nodeID: info.GetNodeId(), plugin: plugin}, nil
}

func (c *cluster) createVolume(ctx context.Context) error {
	reply, err := c.controller.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name:               "pvc-orders",
		CapacityRange:      &csi.CapacityRange{RequiredBytes: 1 << 30},
		VolumeCapabilities: []*csi.VolumeCapability{readWriteOnce()},
		Parameters:         map[string]string{"pool": "rbd"},
	})
	if err != nil {
		return fmt.Errorf("create the volume: %w", err)
	}
	c.volume = reply.GetVolume()
	return nil
}

func (c *cluster) attach(ctx context.Context, p *pod) (publishContext map[string]string, err error) {
	reply, err := c.controller.ControllerPublishVolume(ctx, &csi.ControllerPublishVolumeRequest{
		VolumeId: c.volume.GetVolumeId(), NodeId: p.nodeID, VolumeCapability: readWriteOnce(), VolumeContext: c.volume.GetVolumeContext(),
	})
	return reply.GetPublishContext(), err
}

// start attaches and mounts the volume, and opens the pod's file.
func (c *cluster) start(ctx context.Context, p *pod) error {
	publishContext, err := c.attach(ctx, p)
	if err != nil {
		return fmt.Errorf("attach the volume to %s: %w", p.node.Name, err)
	}
	staging, target := filepath.Join(p.node.Scratch, "staging"), filepath.Join(p.node.Scratch, "pod")
	if err := p.node.Mkdir(ctx, staging); err != nil {
		return err
	}
	_, err = p.plugin.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: c.volume.GetVolumeId(), StagingTargetPath: staging,
		VolumeCapability: readWriteOnce(), VolumeContext: c.volume.GetVolumeContext(), PublishContext: publishContext,
	})
	if err == nil {
		_, err = p.plugin.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
			VolumeId: c.volume.GetVolumeId(), StagingTargetPath: staging, TargetPath: target,
			VolumeCapability: readWriteOnce(), VolumeContext: c.volume.GetVolumeContext(), PublishContext: publishContext,
		})
	}
	if err != nil {
		return fmt.Errorf("mount the volume on %s: %w", p.node.Name, err)
	}
	p.file, err = p.node.Open(ctx, filepath.Join(target, "orders"), os.O_RDWR|os.O_CREATE|syscall.O_DIRECT)
	return err
}

func (p *pod) write(ctx context.Context, text string) error {
	if _, err := p.file.WriteAt(ctx, fmt.Appendf(nil, "%-*s", recordSize, text), 0); err != nil {
		return err
	}
	return p.file.Sync(ctx)
}

func (p *pod) read(ctx context.Context) (string, error) {
	record := make([]byte, recordSize)
	if _, err := p.file.ReadAt(ctx, record, 0); err != nil {
		return "", errors.Join(fmt.Errorf("%s cannot read the volume", p.node.Name), err)
	}
	return strings.TrimSpace(string(record)), nil
}
