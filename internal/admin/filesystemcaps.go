package admin

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/volume"
)

// duties are what a key does on a filesystem, beside reading its map and changing the volumes' records.
type duties struct{ manage, fence, mount bool }

var (
	controllerDuties = duties{manage: true, fence: true}
	nodeDuties       = duties{mount: true}
	allDuties        = duties{manage: true, fence: true, mount: true}
)

func (d duties) String() string {
	var verbs []string
	if d.manage {
		verbs = append(verbs, "manage")
	}
	if d.fence {
		verbs = append(verbs, "fence")
	}
	if d.mount {
		verbs = append(verbs, "mount")
	}
	return strings.Join(verbs, " and ")
}

// grant is one item of a service's caps.
type grant struct{ service, text string }

func (g grant) String() string { return fmt.Sprintf("%s '%s'", g.service, g.text) }

var (
	useRBD        = grant{"mon", "profile rbd"}
	readMaps      = grant{"mon", "allow r"}
	useBlocklist  = grant{"mon", `allow command "osd blocklist"`}
	useManager    = grant{"mgr", "allow rw"}
	commandMDS    = grant{"mds", cephfs.MDSCaps}
	useFilesAtMDS = grant{"mds", "allow rw"}
)

// filesystemCaps are the names that go into the caps for a filesystem.
type filesystemCaps struct{ name, metadataPool, namespace string }

func capsFor(fs *cephfs.Filesystem, records *ceph.Pool) filesystemCaps {
	return filesystemCaps{name: fs.Name, metadataPool: records.Name, namespace: records.Place.Namespace}
}

func (f filesystemCaps) writeRecords() grant {
	return grant{"osd", fmt.Sprintf("allow rw pool=%s namespace=%s", f.metadataPool, f.namespace)}
}

func (f filesystemCaps) writeData() grant { return grant{"osd", cephfs.DataCaps(f.name)} }

// grants returns the least caps for those duties.
func (f filesystemCaps) grants(wanted duties) []grant {
	grants := []grant{readMaps, f.writeRecords()}
	if wanted.manage {
		grants = append(grants, useManager)
	}
	if wanted.fence {
		grants = append(grants, useBlocklist, commandMDS)
	}
	if wanted.mount {
		grants = append(grants, useFilesAtMDS, f.writeData())
	}
	return grants
}

// withGranted adds grants to an account's caps. Like withDriverCaps, it removes none.
func withGranted(account ceph.Account, grants []grant) ceph.Account {
	caps := map[string]string{}
	maps.Copy(caps, account.Caps)
	for _, g := range grants {
		caps[g.service] = withGrants(caps[g.service], []string{g.text}, "allow *")
	}
	account.Caps = caps
	return account
}

// filesystemsOf returns the filesystems whose data pools an account's caps name as setup does.
func filesystemsOf(account ceph.Account) (names []string) {
	for _, text := range volume.SplitList(account.Caps["osd"]) {
		if name, found := strings.CutPrefix(text, cephfs.DataCaps("")); found && volume.IsWord(name) {
			names = append(names, name)
		}
	}
	return names
}

// These three go by the caps' text, so they are false where the caps could not be read.

func isForCephFS(account ceph.Account) bool { return account.Caps["mds"] != "" }

func isOnlyForCephFS(account ceph.Account) bool {
	osd := account.Caps["osd"]
	return isForCephFS(account) && strings.Contains(osd, "tag cephfs") && !strings.Contains(osd, "profile rbd")
}

func commandsMDS(account ceph.Account) bool {
	return slices.Contains(volume.SplitList(account.Caps["mds"]), commandMDS.text)
}
