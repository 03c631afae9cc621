package keys

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path"
	"strings"
	"sync"
	"time"

	vault "github.com/hashicorp/vault/api"

	"github.com/palisade-csi/palisade/internal/volume"
)

// vaultTimeout is well within the kubelet's, so that its Event names Vault.
const vaultTimeout = 10 * time.Second

// transit is a Vault's transit engine. Vault keeps the key that wraps, and stores nothing about a volume.
type transit struct {
	id     string
	entry  vaultEntry
	client *vault.Client
	logins *vaultLogins
}

// transit uses the first that there is of the Secret's token, the entry's role, and $VAULT_TOKEN.
func (w *Wrapper) transit(ctx context.Context, id string, secret Secret) (t transit, err error) {
	t.id, t.logins = id, &w.logins
	if t.entry, err = w.KMSFile.entry(id); err != nil {
		return t, err
	}
	if t.entry.Type != transitType {
		return t, volume.ErrRefused.Errorf("the KMS %q no longer has the type %s", id, transitType)
	}
	if t.client, err = newClient(t.entry); err != nil {
		return t, volume.ErrRefused.Errorf("the KMS %q: %w", id, err)
	}
	token := string(secret.VaultToken)
	switch {
	case !isEmpty(secret.VaultToken):
	case t.entry.Role != "":
		token, err = t.logIn(ctx)
	case t.client.Token() != "":
		return t, nil
	default:
		err = volume.ErrRefused.Errorf("the KMS %q has no vaultRole, and no Secret with %s came with the call",
			id, volume.VaultTokenEntry)
	}
	t.client.SetToken(volume.Clean(token))
	return t, err
}

func newClient(entry vaultEntry) (*vault.Client, error) {
	config := vault.DefaultConfig()
	config.Address, config.Timeout, config.MaxRetries = entry.Address, vaultTimeout, 0 // the caller tries again
	tls := &vault.TLSConfig{CACertBytes: []byte(entry.CA), TLSServerName: entry.ServerName}
	if err := errors.Join(config.Error, config.ConfigureTLS(tls)); err != nil {
		return nil, err
	}
	if transport, isHTTP := config.HttpClient.Transport.(*http.Transport); isHTTP {
		transport.DisableKeepAlives = true // nobody closes the client
	}
	client, err := vault.NewClient(config)
	if err == nil && entry.Namespace != "" {
		client.SetNamespace(entry.Namespace)
	}
	return client, err
}

// vaultLogins holds the token of each entry's last login, so that Vault does not get a new one for each volume.
type vaultLogins struct{ byEntry sync.Map }

type vaultLogin struct {
	token string
	until time.Time
}

// logIn gives Vault the pod's service account token.
func (t transit) logIn(ctx context.Context) (string, error) {
	last, _ := t.logins.byEntry.Load(t.entry)
	if login, _ := last.(vaultLogin); time.Now().Before(login.until) {
		return login.token, nil
	}
	jwt, err := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/token")
	if err != nil {
		return "", volume.ErrRefused.Errorf("the vaultRole of the KMS %q works only in a pod, "+
			"and no Secret with %s came with the call: %w", t.id, volume.VaultTokenEntry, err)
	}
	t.client.ClearToken()
	answer, err := t.write(ctx, path.Join("auth", t.entry.AuthPath, "login"),
		map[string]any{"role": t.entry.Role, "jwt": string(jwt)})
	if err != nil {
		return "", err
	}
	if answer.Auth == nil {
		return "", volume.ErrRefused.Errorf("%s gave no token for the role %q", t, t.entry.Role)
	}
	half := time.Duration(answer.Auth.LeaseDuration) * time.Second / 2
	t.logins.byEntry.Store(t.entry, vaultLogin{token: answer.Auth.ClientToken, until: time.Now().Add(half)})
	return answer.Auth.ClientToken, nil
}

func (t transit) String() string { return fmt.Sprintf("Vault at %s (KMS %q)", t.entry.Address, t.id) }

func (t transit) write(ctx context.Context, path string, data map[string]any) (*vault.Secret, error) {
	answer, err := t.client.Logical().WriteWithContext(ctx, path, data)
	refusal, answered := errors.AsType[*vault.ResponseError](err)
	switch {
	case err == nil && answer != nil:
		return answer, nil
	case err == nil:
		return nil, volume.ErrRefused.Errorf("%s has nothing at %s", t, path)
	case !answered:
		return nil, volume.ErrUnavailable.Errorf("%s cannot be reached: %w", t, err)
	}
	t.logins.byEntry.Delete(t.entry) // its token may have been revoked
	reason := fmt.Sprintf("%.300s", strings.Join(strings.Fields(strings.Join(refusal.Errors, "; ")), " "))
	if refusal.RawError { // a proxy's page, which may repeat the request
		reason = http.StatusText(refusal.StatusCode)
	}
	switch code := refusal.StatusCode; {
	case code == http.StatusForbidden:
		return nil, volume.ErrDenied.Errorf("%s refuses %s: %s: check the token or role, and its policy", t, path, reason)
	case code >= http.StatusInternalServerError || code == http.StatusTooManyRequests:
		return nil, volume.ErrUnavailable.Errorf("%s does not serve: %s", t, reason)
	}
	return nil, volume.ErrRefused.Errorf("%s refuses %s: %s", t, path, reason)
}

// convert has the engine turn one field into another.
func (t transit) convert(ctx context.Context, verb, key, from, value, into string) (string, error) {
	answer, err := t.write(ctx, path.Join(t.entry.Path, verb, key), map[string]any{from: value})
	if err != nil {
		return "", err
	}
	result, _ := answer.Data[into].(string)
	if result == "" {
		return "", volume.ErrRefused.Errorf("%s has no transit engine at %s", t, t.entry.Path)
	}
	return result, nil
}

func (t transit) wrap(ctx context.Context, key volume.Passphrase) (_ volume.WrappedKey, err error) {
	wrapped := volume.WrappedKey{Format: volume.WrappedKeyFormat, KMS: t.id, VaultKey: t.entry.Key}
	plaintext := base64.StdEncoding.EncodeToString([]byte(key))
	wrapped.Ciphertext, err = t.convert(ctx, "encrypt", t.entry.Key, "plaintext", plaintext, "ciphertext")
	return wrapped, err
}

// unwrap uses the transit key that wrapped, as the entry may name a newer one.
func (t transit) unwrap(ctx context.Context, wrapped volume.WrappedKey) (volume.Passphrase, error) {
	if checkPathPart("vaultKey", wrapped.VaultKey) != nil {
		return "", volume.ErrDamagedKey
	}
	plaintext, err := t.convert(ctx, "decrypt", wrapped.VaultKey, "ciphertext", wrapped.Ciphertext, "plaintext")
	if err != nil {
		return "", err
	}
	key, err := base64.StdEncoding.DecodeString(plaintext)
	return volume.Passphrase(key), err
}

// keyVersion returns the start of Vault's ciphertext, such as vault:v2.
func keyVersion(wrapped volume.WrappedKey) string {
	return wrapped.Ciphertext[:max(0, strings.LastIndex(wrapped.Ciphertext, ":"))]
}
