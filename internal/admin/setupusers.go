package admin

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// secretName is the chart's default.
	secretName     = "palisade-ceph"
	nodeSecretName = secretName + nodeSuffix
)

// keySecret is a Kubernetes Secret with a user's key. A new user has its key only once its step has run.
type keySecret struct {
	name    string
	account *ceph.Account
}

// prepareUsers plans the controllers' user and the nodes'. Filesystem is nil where there is none.
func (p *Plan) prepareUsers(
	existing []ceph.Account, policy ceph.KeyPolicy, wanted Installation, filesystem *filesystemCaps,
) error {
	before := accountOf(existing, wanted.User)
	keyType, err := wanted.keyTypeFor(before, policy)
	if err != nil {
		return err
	}
	if served := filesystemsOf(before); len(served) > 0 && wanted.Filesystem == "" {
		p.Warnings = append(p.Warnings, fmt.Sprintf("client.%s keeps its caps for filesystem %s, "+
			"but the values have ceph.filesystem only with --filesystem", wanted.User, strings.Join(served, " and ")))
	}
	controller := withDriverCaps(before, wanted.Pools, "")
	if filesystem != nil {
		// With every duty, so that this key alone also serves.
		controller = withGranted(controller, filesystem.grants(allDuties))
	}
	secrets := []keySecret{{secretName, p.prepareUser(before, controller, keyType)}}

	if wanted.hasNodeKey() {
		before = accountOf(existing, wanted.nodeUser())
		// The controllers' key may be of the older type for krbd's sake, and it is the nodes that run krbd.
		inherited := ceph.KeyPolicy{Allowed: policy.Allowed, Preferred: keyType}
		if keyType, err = wanted.keyTypeFor(before, inherited); err != nil {
			return err
		}
		node := withNodeCaps(before, wanted.Pools, "")
		if filesystem != nil {
			node = withGranted(node, filesystem.grants(nodeDuties))
		}
		node = withGranted(node, nodeGrantsLike(controller))
		secrets = append(secrets, keySecret{nodeSecretName, p.prepareUser(before, node, keyType)})
		p.warnOfSpareCaps(node)
		if slices.Contains(volume.SplitList(controller.Caps["osd"]), "allow *") {
			p.Warnings = append(p.Warnings, fmt.Sprintf("client.%s may use every pool, and client.%s only those that "+
				"setup is given: name each pool and filesystem that has volumes", controller.User, node.User))
		}
	}
	if keyType == ceph.KeyAES256K {
		p.Warnings = append(p.Warnings,
			krbdWarning(wanted.nodeUser())+". For krbd there, run: "+wanted.aesCommands(policy))
	}
	return p.handOver(secrets, wanted.SecretFile)
}

// accountOf returns a user's account, which has no key if the user does not exist.
func accountOf(accounts []ceph.Account, user string) ceph.Account {
	if i := slices.IndexFunc(accounts, func(a ceph.Account) bool { return a.User == user }); i >= 0 {
		return accounts[i]
	}
	return ceph.Account{User: user}
}

// nodeGrantsLike returns what a node needs for the pools and filesystems that earlier runs gave the controllers.
func nodeGrantsLike(controller ceph.Account) (grants []grant) {
	for _, text := range volume.SplitList(controller.Caps["osd"]) {
		if text != "allow *" {
			grants = append(grants, grant{"osd", strings.ReplaceAll(text, "'", `"`)})
		}
	}
	if len(filesystemsOf(controller)) > 0 {
		grants = append(grants, readMaps, useFilesAtMDS)
	}
	return grants
}

func (p *Plan) warnOfSpareCaps(node ceph.Account) {
	needed := []grant{useRBD, readMaps, useFilesAtMDS}
	var spare []string
	for _, service := range []string{"mon", "mgr", "mds"} {
		for _, text := range volume.SplitList(node.Caps[service]) {
			if has := (grant{service, text}); !slices.Contains(needed, has) {
				spare = append(spare, has.String())
			}
		}
	}
	if len(spare) > 0 {
		p.Warnings = append(p.Warnings,
			fmt.Sprintf("client.%s keeps caps that no node needs: %s", node.User, strings.Join(spare, ", ")))
	}
}

// prepareUser plans to give a user the caps of account, and returns where its key will be.
func (p *Plan) prepareUser(before, account ceph.Account, keyType ceph.KeyType) *ceph.Account {
	switch {
	case before.Key == "":
		description := fmt.Sprintf("create client.%s with the caps %s, and an %s key",
			account.User, capsArguments(account), keyType)
		p.add(Step{Action: "create-user", Description: description}, func(s *ceph.Session) (err error) {
			account.Key, err = createAccount(s, account, keyType)
			return err
		})
	case !maps.Equal(account.Caps, before.Caps):
		description := fmt.Sprintf("extend the caps of client.%s to %s", account.User, capsArguments(account))
		p.add(Step{Action: "extend-caps", Description: description},
			onCluster("", func(link *ceph.Link) error { return link.SetCaps(account) }))
	}
	return &account
}

// handOver plans to write the Secrets to a file, if there is one, and notes how they get to Kubernetes.
func (p *Plan) handOver(secrets []keySecret, file string) error {
	p.Notes = []string{"Give the values to Helm with -f, and each key to Kubernetes:"}
	if file != "" {
		if _, err := os.Lstat(file); err == nil {
			return volume.ErrExists.Errorf("--secret-file: %s exists, and is not overwritten", file)
		}
		p.add(Step{Action: "write-secret", Description: "write each key to " + file + " as a Kubernetes Secret"},
			func(*ceph.Session) error { return writeSecrets(file, secrets) })
		p.Notes = append(p.Notes, "  kubectl -n palisade-system apply -f "+file)
		return nil
	}
	for _, secret := range secrets {
		p.Notes = append(p.Notes, fmt.Sprintf("  ceph auth get-key client.%s | kubectl -n palisade-system "+
			"create secret generic %s --from-literal=userID=%[1]s --from-file=userKey=/dev/stdin",
			secret.account.User, secret.name))
	}
	if len(secrets) > 1 {
		p.Notes = append(p.Notes, "For the nodes to use their own key, also give Helm:",
			"  --set ceph.nodeSecret="+nodeSecretName)
	}
	return nil
}

func writeSecrets(path string, secrets []keySecret) error {
	var manifests []string
	for _, secret := range secrets {
		manifest, err := yaml.Marshal(corev1.Secret{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"},
			ObjectMeta: metav1.ObjectMeta{Name: secret.name},
			StringData: secret.account.Secrets(),
		})
		if err != nil {
			return err
		}
		manifests = append(manifests, string(manifest))
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("--secret-file: %w", err)
	}
	_, err = file.WriteString(strings.Join(manifests, "---\n"))
	return errors.Join(err, file.Close())
}

func (i Installation) nodeUser() string { return cmp.Or(i.NodeUser, i.User+nodeSuffix) }

func (i Installation) hasNodeKey() bool { return i.nodeUser() != i.User }
