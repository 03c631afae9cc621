package admin

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	volumekeys "github.com/palisade-csi/palisade/internal/keys"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/volume"
)

// KeySource says where a command finds what unwraps volumes' keys. Each field may be empty.
type KeySource struct {
	// Secret is [NAMESPACE/]NAME, and SecretDir a folder with a file for each of a Secret's entries.
	Secret, SecretDir string
	KMSFile           string
}

var errNoSecret = volume.ErrInvalid.Errorf("name a Secret that has %s, with --secret or --secret-dir",
	volume.PassphraseEntry)

// explainMissingSecret replaces the advice that is meant for a pod's Events.
func explainMissingSecret(err error) error {
	if errors.Is(err, volumekeys.ErrNoPassphrase) {
		return errNoSecret
	}
	return err
}

func (k KeySource) wrapper() *volumekeys.Wrapper {
	return &volumekeys.Wrapper{KMSFile: volumekeys.KMSFile(k.KMSFile)}
}

func (k KeySource) read(ctx context.Context, a *Admin) (volumekeys.Secret, error) {
	var entries map[string]string
	var err error
	switch {
	case k.SecretDir != "":
		entries, err = readSecretDir(k.SecretDir)
	case k.Secret != "":
		entries, err = a.readSecret(ctx, k.Secret)
	}
	return volumekeys.SecretIn(entries), err
}

func readSecretDir(dir string) (map[string]string, error) {
	if _, err := os.Stat(dir); err != nil {
		return nil, volume.ErrInvalid.Errorf("--secret-dir: %w", err)
	}
	entries := map[string]string{}
	for _, name := range []string{volume.PassphraseEntry, volume.PreviousPassphraseEntry, volume.VaultTokenEntry} {
		text, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, volume.ErrInvalid.Errorf("--secret-dir: %w", err)
		}
		entries[name] = string(text)
	}
	return entries, nil
}

func (a *Admin) readSecret(ctx context.Context, name string) (map[string]string, error) {
	secret, err := a.secretRef(name)
	if err != nil {
		return nil, err
	}
	if a.Kube == nil {
		return nil, volume.ErrInvalid.Errorf("--secret: %w", kube.ErrNotConfigured)
	}
	ctx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	entries, err := a.Kube.ReadSecret(ctx, types.NamespacedName{Namespace: secret.Namespace, Name: secret.Name})
	// Kubernetes' own errors have the name.
	switch {
	case err == nil:
		return entries, nil
	case apierrors.IsForbidden(err):
		return nil, volume.ErrRefused.Errorf("--secret: Kubernetes does not let this command read that Secret in "+
			"namespace %s; for the driver's own pods, %s", secret.Namespace, readSecretsFix)
	case apierrors.IsNotFound(err):
		return nil, volume.ErrInvalid.Errorf("--secret: namespace %s has no Secret of that name", secret.Namespace)
	}
	return nil, volume.ErrUnavailable.Errorf("--secret: %w", err)
}

// secretRef reads the flag --secret, and returns nil if it is not set. Its error does not repeat the value, as people
// do give the passphrase itself.
func (a *Admin) secretRef(flag string) (*corev1.SecretReference, error) {
	if flag == "" {
		return nil, nil //nolint:nilnil // absent is an answer
	}
	namespace, name, qualified := strings.Cut(flag, "/")
	if !qualified {
		namespace, name = a.Namespace, flag
	}
	if len(validation.IsDNS1123Label(namespace)) > 0 || len(validation.IsDNS1123Subdomain(name)) > 0 {
		return nil, volume.ErrInvalid.Errorf("--secret must name a Secret, as NAMESPACE/NAME")
	}
	return &corev1.SecretReference{Namespace: namespace, Name: name}, nil
}
