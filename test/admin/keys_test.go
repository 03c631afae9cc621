package admin_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/cephdeploy"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// madeUpKey has a sound header, whatever its type and size.
func madeUpKey(keyType, size byte) string {
	header := []byte{keyType, 0, 0, 0, 0, 0, 0, 0, 0, 0, size, 0}
	return base64.StdEncoding.EncodeToString(append(header, harness.Random(int(size))...))
}

func hasAES256K(t *testing.T) bool {
	t.Helper()
	keyType, err := cephdeploy.DefaultKeyType(harness.Context(t), env.Output)
	harness.Must(t, err)
	return keyType == cephdeploy.AES256K
}

func secretsOf(user, key string) map[string]string {
	return map[string]string{"userID": user, "userKey": key}
}

func TestAKeyThatLibradosCannotDecodeIsRefusedUnprinted(t *testing.T) {
	t.Parallel()
	bad := map[string]string{
		madeUpKey(7, 16): "key type 7 (unknown)",
		madeUpKey(1, 8):  "key type aes, whose secret has 16 bytes, not 8",
		madeUpKey(2, 16): "key type aes256k, whose secret has 32 bytes, not 16",
	}
	if !hasAES256K(t) {
		bad[madeUpKey(2, 32)] = "key type aes256k, and this program's librados is too old"
	}
	workstation := call{workstation: true}
	for key, phrase := range bad {
		_, err := env.TryCreate(t, harness.Claim{Secrets: secretsOf("someone", key)})
		harness.WantCode(t, err, codes.InvalidArgument, phrase)
		own := credentials(t, lab.Key{UserID: "someone", UserKey: key})
		palisade(t, "status", "--credentials-dir", own).want(badUsage, phrase).wantNo(key)

		dir := t.TempDir()
		keyring := writeFile(t, dir, "keyring", "[client.admin]\nkey = "+key+"\n")
		keyfile := writeFile(t, dir, "key", key)
		for _, setting := range []string{"key = " + key, "keyfile = " + keyfile, "keyring = " + keyring} {
			conf := writeFile(t, dir, "ceph.conf", "[global]\nmon host = 10.0.0.1\n"+setting+"\n")
			workstation.run(t, "status", "--conf", conf).want(badUsage, phrase).wantNo(key)
		}
		// Librados reads these by itself, though the command has a good key.
		call{env: []string{"CEPH_KEYRING=" + keyring, "CEPH_ARGS=--key=" + key}}.run(t, "fences").want(0).wantNo(key)
	}
}

func TestAKeyMayBeWrapped(t *testing.T) {
	t.Parallel()
	key, err := env.Key(lab.Controller)
	harness.Must(t, err)
	start := key.UserKey[:21]
	key.UserKey = start + "\r\n" + key.UserKey[len(start):]
	palisade(t, "fences", "--credentials-dir", credentials(t, key)).want(0).wantNo(start)
}

func TestAFailedLoginNamesItsCause(t *testing.T) {
	t.Parallel()
	wrong := lab.Key{UserID: lab.ControllerUser, UserKey: madeUpKey(1, 16)}
	_, err := env.TryCreate(t, harness.Claim{Secrets: secretsOf(wrong.UserID, wrong.UserKey)})
	harness.WantCode(t, err, codes.Unauthenticated, "the key is wrong", "does not allow the key type aes")
	palisade(t, "doctor", "--credentials-dir", credentials(t, wrong)).want(denied, "the key is wrong").wantNo("resolve")

	// Over msgr1, most of Ceph 20's refusals are lost, so one try would prove little.
	for _, monitor := range []string{"10.0.0.1:6789", "10.0.0.1"} {
		file := writeFile(t, t.TempDir(), "config.json", fmt.Sprintf(`[{"clusterID":"lab","monitors":[%q]}]`, monitor))
		for range 5 {
			palisade(t, "status", "--cluster-file", file, "--credentials-dir", credentials(t, wrong)).want(denied, "the key is wrong")
		}
	}

	// The lab's network has no route out, so no name resolves.
	for monitor, phrase := range map[string]string{"mon.invalid": "names resolve", "10.0.0.999": "monitors' addresses"} {
		file := writeFile(t, t.TempDir(), "config.json", fmt.Sprintf(`[{"clusterID":"lab","monitors":[%q]}]`, monitor))
		palisade(t, "status", "--cluster-file", file).want(unreachable, phrase).wantNo("down or out of reach")
	}
}

func TestSetupAndDoctorLeadToAKeyForAnyKRBD(t *testing.T) {
	setup := func(args ...string) result {
		return call{workstation: true}.run(t, append([]string{"setup", "--pool=rbd", "--yes"}, args...)...)
	}
	doctor := func(user string) result { return palisade(t, "doctor", "--user="+user, "-o=json") }
	setup("--key-type=des").want(badUsage, "aes and aes256k")
	if !hasAES256K(t) {
		setup("--user=typed", "--key-type=aes256k").want(refused, "does not allow keys of type aes256k")
		setup("--user=typed", "--key-type=aes").want(0, "an aes key").wantNo("Linux 7.0")
		doctor("typed").want(0, "client.typed has the type aes,")
		return
	}
	const warning = "client.typed-node has the type aes256k, which krbd cannot use before Linux 7.0"
	setup("--user=typed").want(0, warning, "--user typed-aes --key-type aes")
	setup("--user=typed", "--key-type=aes").want(refused, "name a new --user")
	if !env.Options.AESKeys {
		setup("--user=typed-aes", "--key-type=aes").want(refused, "ceph mon set auth_allowed_ciphers aes,aes256k")
	}
	var found struct{ Findings []admin.Finding }
	harness.Must(t, json.Unmarshal([]byte(doctor("typed-node").want(0, warning).stdout), &found))
	i := slices.IndexFunc(found.Findings, func(f admin.Finding) bool { return strings.Contains(f.Message, warning) })
	env.Run(t, "sh", "-c", found.Findings[i].Fix+" --yes")
	doctor("typed-aes").want(0, "client.typed-aes can fence", "client.typed-aes has the type aes,")
	if env.Options.AESKeys {
		return
	}

	key := lab.Key{UserID: "typed-aes", UserKey: env.Run(t, "ceph", "auth", "get-key", "client.typed-aes")}
	env.Run(t, "ceph", "mon", "set", "auth_allowed_ciphers", "aes256k")
	palisade(t, "status", "--credentials-dir", credentials(t, key)).want(denied, "does not allow the key type aes")
	doctor("typed-aes").want(unwell, "which the cluster does not allow")
}
