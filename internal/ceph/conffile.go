package ceph

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/volume"
)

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
	options, err := f.options(user, "mon_host", "key", "keyfile", "keyring")
	if err == nil {
		cluster.Monitors = monitorItem.FindAllString(options["mon_host"], -1)
		if err = cluster.check(); len(cluster.Monitors) == 0 {
			err = errors.New("it has no mon_host")
		}
	}
	if err != nil {
		return Login{}, volume.ErrInvalid.Errorf("%s: %w", f.Conf, err)
	}
	key := options["key"]
	switch {
	case f.Keyring != "":
		key, err = keyIn([]string{f.Keyring}, user)
	case key == "" && options["keyfile"] != "":
		key, err = readText(options["keyfile"])
	case key == "":
		key, err = keyIn(volume.SplitList(options["keyring"]), user)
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

// options has librados read the file, as it knows the sections, defaults and $variables.
func (f ConfFiles) options(user string, names ...string) (map[string]string, error) {
	if _, err := readText(f.Conf); err != nil {
		return nil, cmp.Or(errors.Unwrap(err), err)
	}
	handle, err := rados.NewConnWithUser(user)
	if err != nil {
		return nil, err
	}
	if err := handle.ReadConfigFile(f.Conf); err != nil {
		return nil, fmt.Errorf("it is not a Ceph configuration file: %w", err)
	}
	options := map[string]string{}
	for _, name := range names {
		if options[name], err = handle.GetConfigOption(name); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	return options, nil
}

// keyIn returns a user's key from the first of the keyrings that has it.
func keyIn(keyrings []string, user string) (string, error) {
	for _, path := range keyrings {
		text, err := readText(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
		var section string
		for line := range strings.Lines(text) {
			name, value, _ := strings.Cut(line, "=")
			if name = volume.Clean(name); strings.HasPrefix(name, "[") {
				section = name
			} else if name == "key" && section == "[client."+user+"]" {
				return strings.Trim(volume.Clean(value), `"`), nil
			}
		}
	}
	return "", fmt.Errorf("it is in none of %s: give --keyring, or another user with --id", strings.Join(keyrings, ", "))
}
