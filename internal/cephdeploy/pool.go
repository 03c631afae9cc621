package cephdeploy

import "context"

// CreatePool makes a pool with the cluster's number of replicas. It needs no OSD.
func (h Host) CreatePool(ctx context.Context, name string) error {
	return h.Ceph(ctx, "osd", "pool", "create", name)
}

// InitRBDPool prepares a pool for RBD images. It returns once the pool takes writes.
func (h Host) InitRBDPool(ctx context.Context, name string) error {
	_, err := h.asAdmin(ctx, "rbd", "pool", "init", name)
	return err
}
