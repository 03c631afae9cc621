package ceph

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"regexp"
	"strconv"
	"strings"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/volume"
)

// blankKey stands in where a cluster has no cephx, and so never looks at the key.
const blankKey = "AQAAAAAAAAAAABAAAAAAAAAAAAAAAAAAAAAAAA=="

// lookupSRV is a variable so that tests ask no DNS server.
var lookupSRV = net.LookupSRV

// ConfFiles are the files that Ceph's own programs log in with.
type ConfFiles struct {
	Conf string
	// Keyring is by default where Conf, or else Ceph, says.
	Keyring string
	User    string
}

// Login takes the monitors and the key from the files, and no other setting. Cluster gives the rest.
func (f ConfFiles) Login(cluster Cluster) (Login, error) {
	user := strings.TrimPrefix(f.User, "client.")
	if err := volume.CheckWord("--id", user); err != nil {
		return Login{}, err
	}
	text, err := readText(f.Conf)
	if err != nil {
		return Login{}, volume.ErrInvalid.Errorf("%s: %w", f.Conf, cmp.Or(errors.Unwrap(err), err))
	}
	settings := parseINI(text)
	options, err := f.options(user, "mon_host_override", "mon_host", "mon_dns_srv_name", "key", "keyfile", "keyring")
	if err == nil {
		cluster.Monitors, err = findMonitors(options, settings)
	}
	if err == nil {
		err = cluster.check()
	}
	if err != nil {
		return Login{}, volume.ErrInvalid.Errorf("%s: %w", f.Conf, err)
	}
	key := options["key"]
	switch {
	case f.Keyring != "":
		key, err = keyIn([]string{f.Keyring}, user)
	case withoutCephx(settings, user):
		key = blankKey
	case key == "" && options["keyfile"] != "":
		key, err = readText(options["keyfile"])
	case key == "":
		key, err = keyIn(strings.FieldsFunc(options["keyring"], isListSeparator), user)
	}
	var login Login
	if err == nil {
		login, err = Secrets{"userID": user, "userKey": key}.login(cluster)
	}
	if err != nil {
		return Login{}, volume.ErrInvalid.Errorf("the key of client.%s: %w", user, err)
	}
	return login, nil
}

// withoutCephx reports whether the user's auth_client_required is "none".
func withoutCephx(settings []iniSetting, user string) bool {
	required := map[string]string{}
	for _, setting := range settings {
		if setting.name == "auth_client_required" {
			required[setting.section] = setting.value
		}
	}
	return cmp.Or(required["client."+user], required["client"], required["global"]) == "none"
}

// findMonitors looks where Ceph's own programs do, in their order.
func findMonitors(options map[string]string, settings []iniSetting) ([]string, error) {
	if hosts := cmp.Or(options["mon_host_override"], options["mon_host"]); hosts != "" {
		return []string{hosts}, nil
	}
	var monitors []string
	for _, setting := range settings {
		if strings.HasPrefix(setting.section, "mon.") && setting.name == "mon_addr" {
			monitors = append(monitors, setting.value)
		}
	}
	if len(monitors) > 0 {
		return monitors, nil
	}
	// The option is SERVICE or SERVICE_DOMAIN. Without a domain, the resolver's search list gives it.
	service, domain, _ := strings.Cut(options["mon_dns_srv_name"], "_")
	name := strings.TrimSuffix("_"+service+"._tcp."+domain, ".")
	_, records, err := lookupSRV("", "", name)
	for _, rec := range records {
		monitors = append(monitors, net.JoinHostPort(rec.Target, strconv.Itoa(int(rec.Port))))
	}
	if len(monitors) == 0 {
		return nil, errors.Join(fmt.Errorf("it has no mon_host, and DNS has no SRV record %s", name), err)
	}
	return monitors, nil
}

// options has librados read the file, as it knows the sections, defaults and $variables.
// It also applies $CEPH_ARGS and $CEPH_KEYRING.
func (f ConfFiles) options(user string, names ...string) (map[string]string, error) {
	handle, err := rados.NewConnWithUser(user)
	if err != nil {
		return nil, err
	}
	// With cephx on, librados loads the keyring as soon as it learns its name, and aborts on a byte order mark there.
	for _, option := range []string{"auth_client_required", "auth_cluster_required", "auth_service_required"} {
		if err := handle.SetConfigOption(option, "none"); err != nil {
			return nil, err
		}
	}
	if err := handle.ReadConfigFile(f.Conf); err != nil {
		return nil, fmt.Errorf("it is not a Ceph configuration file: %w", err)
	}
	if err := handle.ParseDefaultConfigEnv(); err != nil {
		return nil, fmt.Errorf("$CEPH_ARGS: %w", err)
	}
	options := map[string]string{}
	for _, name := range names {
		if options[name], err = handle.GetConfigOption(name); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	return options, nil
}

func isListSeparator(r rune) bool { return strings.ContainsRune(",; \t", r) }

// keyIn returns a user's key from the first of the keyrings that has it.
func keyIn(keyrings []string, user string) (string, error) {
	problems := []error{
		fmt.Errorf("it is in none of %s: give --keyring, or another user with --id", strings.Join(keyrings, ", ")),
	}
	for _, path := range keyrings {
		// Like Ceph, pass over a keyring that is another user's to read.
		text, err := readText(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			problems = append(problems, err)
		}
		for _, setting := range parseINI(text) {
			if setting.section == "client."+user && setting.name == "key" {
				return setting.value, nil
			}
		}
	}
	return "", errors.Join(problems...)
}

type iniSetting struct{ section, name, value string }

var iniComment = regexp.MustCompile(`[#;].*`)

// parseINI reads what librados has no call for: keyrings, and the sections of monitors.
func parseINI(text string) []iniSetting {
	var settings []iniSetting
	var section string
	for line := range strings.Lines(text) {
		line = volume.Clean(iniComment.ReplaceAllString(line, ""))
		if strings.HasPrefix(line, "[") {
			section = volume.Clean(strings.Trim(line, "[]"))
		} else if name, value, found := strings.Cut(line, "="); found {
			name = strings.Join(strings.Fields(name), "_")
			settings = append(settings, iniSetting{section, name, strings.Trim(volume.Clean(value), `"'`)})
		}
	}
	return settings
}
