package kube

import (
	"context"
	"encoding/json"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

const snapshotVersion = "snapshot.storage.k8s.io/v1"

// Snapshot is the part of a VolumeSnapshot that Palisade uses.
type Snapshot struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Source struct {
			Claim string `json:"persistentVolumeClaimName,omitempty"`
		} `json:"source"`
		Class string `json:"volumeSnapshotClassName,omitempty"`
	} `json:"spec"`
	Status struct {
		Ready bool `json:"readyToUse"`
		// Taken is nil until the driver has made the snapshot.
		Taken *metav1.Time `json:"creationTime"`
		Error struct {
			Message string `json:"message"`
		} `json:"error"`
	} `json:"status,omitzero"`
}

func atSnapshots(request *rest.Request, namespace string, name ...string) *rest.Request {
	path := append([]string{"apis", snapshotVersion, "namespaces", namespace, "volumesnapshots"}, name...)
	return request.AbsPath(path...).SetHeader("Content-Type", runtime.ContentTypeJSON)
}

// ListSnapshots returns the VolumeSnapshots of a namespace that match a label selector.
func (c *Client) ListSnapshots(ctx context.Context, namespace, selector string) ([]Snapshot, error) {
	request := atSnapshots(c.raw.Get(), namespace).Param("labelSelector", selector)
	list, err := askJSON[struct{ Items []Snapshot }](ctx, request)
	return list.Items, err
}

// CreateSnapshot stores a new VolumeSnapshot.
func (c *Client) CreateSnapshot(ctx context.Context, snapshot Snapshot) error {
	snapshot.APIVersion, snapshot.Kind = snapshotVersion, "VolumeSnapshot"
	return sendJSON(ctx, atSnapshots(c.raw.Post(), snapshot.Namespace), snapshot)
}

// DeleteSnapshot deletes a VolumeSnapshot that has not changed since it was read.
func (c *Client) DeleteSnapshot(ctx context.Context, snapshot Snapshot) error {
	unchanged := &metav1.Preconditions{UID: &snapshot.UID, ResourceVersion: &snapshot.ResourceVersion}
	request := atSnapshots(c.raw.Delete(), snapshot.Namespace, snapshot.Name)
	return sendJSON(ctx, request, metav1.DeleteOptions{Preconditions: unchanged})
}

func sendJSON[T any](ctx context.Context, request *rest.Request, body T) error {
	encoded, err := json.Marshal(body)
	if err == nil {
		_, err = askJSON[struct{}](ctx, request.Body(encoded))
	}
	return err
}
