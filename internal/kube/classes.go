package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// ClassKind is a kind of class that names a CSI driver.
type ClassKind string

// The kinds of class.
const (
	StorageClass       ClassKind = "StorageClass"
	AttributesClass    ClassKind = "VolumeAttributesClass"
	SnapshotClass      ClassKind = "VolumeSnapshotClass"
	GroupSnapshotClass ClassKind = "VolumeGroupSnapshotClass"
)

var classGroups = map[ClassKind]string{
	StorageClass:       "storage.k8s.io",
	AttributesClass:    "storage.k8s.io",
	SnapshotClass:      "snapshot.storage.k8s.io",
	GroupSnapshotClass: "groupsnapshot.storage.k8s.io",
}

// Class is what the kinds of class have in common.
type Class struct {
	Kind         ClassKind
	Name, Driver string
	Parameters   map[string]string
	MountOptions []string
}

func (c Class) String() string { return string(c.Kind) + " " + c.Name }

// classList decodes every kind of class. Each kind names its driver in a different field.
type classList struct {
	Items []struct {
		Metadata     metav1.ObjectMeta `json:"metadata"`
		Provisioner  string            `json:"provisioner"`
		Driver       string            `json:"driver"`
		DriverName   string            `json:"driverName"`
		Parameters   map[string]string `json:"parameters"`
		MountOptions []string          `json:"mountOptions"`
	} `json:"items"`
}

// Classes lists the classes of every driver. A kind that the cluster does not serve has none.
func (c *Client) Classes(ctx context.Context, kind ClassKind) ([]Class, error) {
	var list classList
	group, err := askJSON[metav1.APIGroup](ctx, c.raw.Get().AbsPath("apis", classGroups[kind]))
	if err == nil {
		plural := strings.ToLower(string(kind)) + "es"
		list, err = askJSON[classList](ctx, c.raw.Get().AbsPath("apis", group.PreferredVersion.GroupVersion, plural))
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("list each %s: %w", kind, err)
	}
	var classes []Class
	for _, item := range list.Items {
		classes = append(classes, Class{
			Kind: kind, Name: item.Metadata.Name, Driver: cmp.Or(item.Provisioner, item.Driver, item.DriverName),
			Parameters: item.Parameters, MountOptions: item.MountOptions,
		})
	}
	return classes, nil
}

func askJSON[T any](ctx context.Context, request *rest.Request) (answer T, err error) {
	result := request.SetHeader("Accept", runtime.ContentTypeJSON).Do(ctx)
	if err := result.Error(); err != nil { // unlike Raw's error, this has the server's own words
		return answer, err
	}
	body, err := result.Raw()
	if err == nil {
		err = json.Unmarshal(body, &answer)
	}
	return answer, err
}
