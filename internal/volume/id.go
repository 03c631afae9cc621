package volume

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

const (
	// MaxIDLength is the CSI limit on volume and snapshot ids.
	MaxIDLength = 128
	// MaxPlaceLength bounds a clusterID and a RADOS namespace together, so that every id fits.
	MaxPlaceLength = 80
	// MaxNameLength bounds the name of a volume or snapshot.
	MaxNameLength = 512

	maxPlainName = 90
)

// Backing is what a volume is made of. Its id says so, because that decides which key may read its record.
type Backing string

const (
	// RBD is an image.
	RBD Backing = ""
	// CephFS is a subvolume of a CephFS class.
	CephFS Backing = "cephfs"
	// SharedFilesystem is a subvolume for a claim of a block class. That class's Secrets are meant for RBD, so the
	// volume is always reached with the driver's own key.
	SharedFilesystem Backing = "shared-filesystem"
)

// An id begins with its version.
var (
	volumeIDVersions   = map[Backing]string{RBD: "v1", CephFS: "f1", SharedFilesystem: "r1"}
	snapshotIDVersions = map[Backing]string{RBD: "s1", CephFS: "fs1", SharedFilesystem: "rs1"}
)

var (
	wordPattern = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)
	hexPattern  = regexp.MustCompile(`^[0-9a-f]{1,32}$`)
	notInWord   = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)
)

// Place is a pool, or a RADOS namespace in it, in one cluster. For CephFS that is the filesystem's metadata pool.
type Place struct {
	Cluster   string  `json:"cluster"`
	Pool      int64   `json:"pool"`
	Namespace string  `json:"namespace,omitempty"`
	Backing   Backing `json:"backing,omitempty"`
}

// OnCephFS reports whether the place holds subvolumes.
func (p Place) OnCephFS() bool { return p.Backing != RBD }

// ID locates an image. It holds the image's id, not its name, so a late call
// about a deleted volume cannot reach a new one of the same name. A subvolume has a token in its place.
type ID struct {
	Place
	Image string `json:"image"`
}

func (id ID) String() string { return id.format(volumeIDVersions) }

func (id ID) format(versions map[Backing]string) string {
	return fmt.Sprintf("%s:%s:%d:%s:%s", versions[id.Backing], id.Cluster, id.Pool, id.Namespace, id.Image)
}

// SnapshotID locates one snapshot of a volume.
type SnapshotID struct {
	Volume ID     `json:"volume"`
	Token  string `json:"token"`
}

func (id SnapshotID) String() string { return id.Volume.format(snapshotIDVersions) + ":" + id.Token }

// ParseID reads a volume id. It returns ErrNotFound for text that this driver cannot have issued.
func ParseID(text string) (ID, error) {
	id, ok := parseID(text, volumeIDVersions)
	if !ok {
		return ID{}, ErrNotFound.Errorf("volume %.128q does not exist: that is not a Palisade volume id", text)
	}
	return id, nil
}

// ParseSnapshotID reads a snapshot id, as ParseID reads a volume id.
func ParseSnapshotID(text string) (SnapshotID, error) {
	if cut := strings.LastIndexByte(text, ':'); cut > 0 && len(text) <= MaxIDLength {
		if id, ok := parseID(text[:cut], snapshotIDVersions); ok && hexPattern.MatchString(text[cut+1:]) {
			return SnapshotID{Volume: id, Token: text[cut+1:]}, nil
		}
	}
	return SnapshotID{}, ErrNotFound.Errorf("snapshot %.128q does not exist: that is not a Palisade snapshot id", text)
}

func parseID(text string, versions map[Backing]string) (ID, bool) {
	if len(text) > MaxIDLength {
		return ID{}, false
	}
	parts := strings.Split(text, ":")
	if len(parts) != 5 {
		return ID{}, false
	}
	pool, err := strconv.ParseUint(parts[2], 10, 31)
	id := ID{Place: Place{Cluster: parts[1], Pool: int64(pool), Namespace: parts[3]}, Image: parts[4]}
	for backing, version := range versions {
		if version == parts[0] {
			id.Backing = backing
		}
	}
	return id, err == nil && IsWord(id.Cluster) && (id.Namespace == "" || IsWord(id.Namespace)) &&
		hexPattern.MatchString(id.Image) && id.format(versions) == text
}

// IsWord reports whether text is safe in an id, an option string and a file name.
func IsWord(text string) bool { return len(text) <= 253 && wordPattern.MatchString(text) }

// CheckWord is IsWord with an error that names the field.
func CheckWord(field, text string) error {
	if IsWord(text) {
		return nil
	}
	return ErrInvalid.Errorf("%s is %.64q: "+
		"use 1 to 253 letters, digits, '_', '.' and '-', not starting with '.' or '-'", field, text)
}

// CheckName checks the name that Kubernetes gives a volume or snapshot.
func CheckName(name string) error {
	switch {
	case name == "":
		return Missing("name")
	case len(name) > MaxNameLength:
		return ErrInvalid.Errorf("name has %d bytes: at most %d are allowed", len(name), MaxNameLength)
	case strings.ContainsRune(name, 0):
		return ErrInvalid.Errorf("name is %.64q: it may not hold a NUL", name)
	}
	return nil
}

// CephName derives the name of an image or RBD snapshot from its CSI name.
func CephName(prefix, name string) string {
	plain := prefix + name
	if len(plain) <= maxPlainName && IsWord(plain) {
		return plain
	}
	readable := strings.TrimLeft(notInWord.ReplaceAllString(plain, "_"), ".-")
	return fmt.Sprintf("%.48s_%s", readable, Digest(plain))
}

// Digest returns 32 hex digits that stand for text.
func Digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:16])
}

// NewToken returns 12 random hex digits.
func NewToken() string {
	var token [6]byte
	_, _ = rand.Read(token[:]) // never fails
	return hex.EncodeToString(token[:])
}

// MaxNodeIDLength is the CSI limit on node ids.
const MaxNodeIDLength = 256

// NodeID returns the id of a node in an instance, which may be empty.
func NodeID(name, instance string) string {
	if instance == "" {
		return name
	}
	return name + "@" + instance
}

// InheritedToken stands for a snapshot that another driver took.
const InheritedToken = "0"
