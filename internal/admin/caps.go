package admin

import (
	"maps"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// withDriverCaps adds the caps that a controller needs to an account. It removes none, as others may use the account.
func withDriverCaps(account ceph.Account, pools []string, namespace string) ceph.Account {
	return withGranted(withNodeCaps(account, pools, namespace), []grant{useBlocklist})
}

// withNodeCaps is withDriverCaps for a node, which adds blocklist entries and removes none.
func withNodeCaps(account ceph.Account, pools []string, namespace string) ceph.Account {
	var osd []string
	for _, pool := range pools {
		grant := "profile rbd pool=" + pool
		if namespace != "" {
			grant += " namespace=" + namespace
		}
		osd = append(osd, grant)
	}
	caps := map[string]string{}
	maps.Copy(caps, account.Caps)
	caps["mon"] = withGrants(caps["mon"], []string{useRBD.text}, "allow *")
	caps["osd"] = withGrants(caps["osd"], osd, "allow *", "profile rbd")
	account.Caps = caps
	return account
}

// withGrants adds to a service's caps each wanted grant that they lack, unless they hold one that covers all.
func withGrants(caps string, wanted []string, covering ...string) string {
	have := volume.SplitList(strings.ReplaceAll(caps, "'", `"`))
	if slices.ContainsFunc(have, func(grant string) bool { return slices.Contains(covering, grant) }) {
		return caps
	}
	for _, grant := range wanted {
		if !slices.Contains(have, grant) {
			caps += ", " + grant
		}
	}
	return strings.TrimPrefix(caps, ", ")
}

// capsArguments are an account's caps as "ceph auth" takes them in a shell.
func capsArguments(account ceph.Account) string {
	var arguments []string
	for _, service := range slices.Sorted(maps.Keys(account.Caps)) {
		arguments = append(arguments, service, "'"+strings.ReplaceAll(account.Caps[service], "'", `'\''`)+"'")
	}
	return strings.Join(arguments, " ")
}
