package keys

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
	"os"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/internal/volume"
)

// KMSFile is the path of a file like ceph-csi's, which maps each encryptionKMSID to its settings. It may be empty.
// It is read at each use, so a change needs no restart.
type KMSFile string

const transitType = "vault-transit"

// vaultEntry is an entry of the type vault-transit.
type vaultEntry struct {
	Type       string `json:"encryptionKMSType"`
	Address    string `json:"vaultAddress"`
	Namespace  string `json:"vaultNamespace"`
	CA         string `json:"vaultCA"`
	ServerName string `json:"vaultTLSServerName"`
	Path       string `json:"vaultTransitPath"`
	Key        string `json:"vaultTransitKey"`
	Role       string `json:"vaultRole"`
	AuthPath   string `json:"vaultAuthPath"`
}

// Resolve checks a class's encryptionKMSID, and returns the id to store: none where a Secret's passphrase wraps keys.
func (f KMSFile) Resolve(id string) (string, error) {
	if id == "" || id == volume.DefaultKMS {
		return "", nil
	}
	entry, err := f.entry(id)
	if entry.Type != transitType {
		id = ""
	}
	return id, err
}

// HasRole reports whether pods log in to that entry's Vault with no Secret.
func (f KMSFile) HasRole(id string) bool {
	entry, err := f.entry(id)
	return err == nil && entry.Role != ""
}

func (f KMSFile) entry(id string) (entry vaultEntry, _ error) {
	entries, err := f.read()
	if err != nil {
		return entry, volume.ErrRefused.Errorf("the KMS file %s: %w", f, err)
	}
	text, listed := entries[id]
	if !listed {
		return entry, volume.ErrRefused.Errorf("the KMS %.64q is not in the Helm value encryption.kms (--kms-file), "+
			"which has %q", id, slices.Sorted(maps.Keys(entries)))
	}
	if entry, err = parseEntry(text); err != nil {
		return entry, volume.ErrRefused.Errorf("the KMS %q in %s: %w", id, f, err)
	}
	return entry, nil
}

func (f KMSFile) read() (entries map[string]json.RawMessage, _ error) {
	if f == "" {
		return entries, nil
	}
	text, err := os.ReadFile(string(f))
	if err == nil {
		err = yaml.Unmarshal(text, &entries)
	}
	return entries, err
}

func parseEntry(text []byte) (entry vaultEntry, _ error) {
	var kind struct {
		Type   string `json:"encryptionKMSType"`
		Secret string `json:"secretName"`
	}
	if err := json.Unmarshal(text, &kind); err != nil {
		return entry, err
	}
	switch volume.Clean(kind.Type) {
	case string(volume.KeyInMetadata): // a class that has come from ceph-csi
		if kind.Secret != "" {
			return entry, fmt.Errorf("secretName is not read: take it out, and name that Secret in the class " +
				"as csi.storage.k8s.io/node-stage-secret-name")
		}
		return entry, nil
	case transitType:
	default:
		return entry, fmt.Errorf("encryptionKMSType is %.32q: allowed are %s and %s",
			kind.Type, transitType, volume.KeyInMetadata)
	}
	if err := yaml.UnmarshalStrict(text, &entry); err != nil {
		return entry, err
	}
	entry.clean()
	return entry, entry.check()
}

func (e *vaultEntry) clean() {
	for _, field := range []*string{
		&e.Type, &e.Address, &e.Namespace, &e.ServerName, &e.Path, &e.Key, &e.Role, &e.AuthPath,
	} {
		*field = volume.Clean(*field)
	}
	e.Path = cmp.Or(strings.Trim(e.Path, "/"), "transit")
	// Ceph-csi has the whole path of the login here, and Vault's own tools only the mount.
	mount := strings.TrimPrefix(strings.TrimPrefix(strings.Trim(e.AuthPath, "/"), "v1/"), "auth/")
	e.AuthPath = cmp.Or(strings.TrimSuffix(mount, "/login"), "kubernetes")
}

func (e *vaultEntry) check() error {
	address, err := url.Parse(e.Address)
	if err != nil || address.Host == "" || address.User != nil || address.Scheme != "https" && address.Scheme != "http" {
		return fmt.Errorf("vaultAddress must be a URL with no password, such as https://vault.example.com:8200")
	}
	return cmp.Or(checkPathPart("vaultTransitKey", e.Key),
		checkPath("vaultTransitPath", e.Path), checkPath("vaultAuthPath", e.AuthPath))
}

func checkPath(name, path string) (err error) {
	for part := range strings.SplitSeq(path, "/") {
		err = cmp.Or(err, checkPathPart(name, part))
	}
	return err
}

// checkPathPart keeps a name from leading to another of Vault's paths.
func checkPathPart(name, part string) error {
	if part == "." || part == ".." {
		return fmt.Errorf("%s may not have %q", name, part)
	}
	return volume.CheckWord(name, part)
}
