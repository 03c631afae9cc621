package bundled

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

// observation is Ceph as one pass saw it.
type observation struct {
	leader string
	quorum []string
	// monitors has the address of each, in the quorum or not.
	monitors map[string]netip.Addr
	osds     []osdState
	pools    []poolState
	rules    []string
	// placementTries is CRUSH's choose_total_tries.
	placementTries int
	filesystems    cephdeploy.FilesystemMap
	// groups is empty while no manager answers.
	groups []placementGroup
	// checks are the codes of the health warnings that are not muted.
	checks []string
	// versions are those that the OSDs run.
	versions []string
	// settled is set once the manager has had the time to hear of the last OSD that started or stopped.
	settled bool
}

type osdState struct {
	id     int
	uuid   string
	up, in bool
	// upFrom is the epoch of its last start. Before its first it is 0, and the OSD has no host and no size.
	upFrom int
	host   string
	bytes  int64
}

type poolState struct {
	id, size, groups int
	name, rule       string
	hasApplication   bool
	stored           int64
}

// localTo returns the node of a local pool, or "".
func (p poolState) localTo() string {
	if node, isLocal := strings.CutPrefix(p.rule, localPrefix); isLocal {
		return node
	}
	return ""
}

type placementGroup struct {
	pool   int
	states []string
	acting []int
}

func (g placementGroup) is(state string) bool { return slices.Contains(g.states, state) }

func (g placementGroup) active() bool { return g.is("active") && !g.is("stale") }

func (g placementGroup) clean() bool { return g.active() && g.is("clean") }

// complete reports whether it has all its copies, though maybe not yet where they belong.
func (g placementGroup) complete() bool {
	return g.active() && !g.is("degraded") && !g.is("undersized")
}

func (o observation) inQuorum(node string) bool { return slices.Contains(o.quorum, node) }

func (o observation) hasMonitor(node string) bool { return o.monitors[node].IsValid() }

func (o observation) osd(uuid string) (osdState, bool) {
	return find(o.osds, func(osd osdState) bool { return osd.uuid == uuid })
}

func (o observation) pool(name string) (poolState, bool) {
	return find(o.pools, func(pool poolState) bool { return pool.name == name })
}

// allGroups reports whether the pool's placement groups are known to pass the test.
func (o observation) allGroups(pool poolState, test func(placementGroup) bool) bool {
	ofPool := filter(o.groups, func(g placementGroup) bool { return g.pool == pool.id })
	return o.settled && len(ofPool) > 0 && all(ofPool, test)
}

// observer reads Ceph through librados, as the ceph command would take too much of an idle node's CPU.
type observer struct {
	conf string
	conn *rados.Conn
}

func (o *observer) connect() error {
	conn, err := rados.NewConn()
	if err != nil {
		return err
	}
	err = errors.Join(conn.ReadConfigFile(o.conf),
		conn.SetConfigOption("client_mount_timeout", "2"), conn.SetConfigOption("rados_mon_op_timeout", "4"))
	if err == nil {
		err = conn.Connect()
	}
	if err != nil {
		conn.Shutdown()
		return err
	}
	o.conn = conn
	return nil
}

func (o *observer) observe() (seen observation, err error) {
	if o.conn == nil {
		err = o.connect()
	}
	for _, read := range []func(*observation) error{o.readMonitors, o.readOSDs, o.readPools, o.readRest} {
		if err == nil {
			err = read(&seen)
		}
	}
	if err != nil && o.conn != nil { // the next connection takes the monitors from the file again
		o.conn.Shutdown()
		o.conn = nil
	}
	if err != nil {
		return seen, fmt.Errorf("Ceph's monitors do not answer: %w", err) //nolint:staticcheck // a name
	}
	o.readGroups(&seen)
	return seen, nil
}

type request struct {
	Prefix   string   `json:"prefix"`
	Format   string   `json:"format"`
	Detail   string   `json:"detail,omitempty"`
	Contents []string `json:"dumpcontents,omitempty"`
}

func ask[T any](conn *rados.Conn, r request) (answer T, _ error) {
	r.Format = "json"
	text, err := json.Marshal(r)
	if err == nil {
		text, _, err = conn.MonCommand(text)
	}
	if err == nil {
		err = json.Unmarshal(text, &answer)
	}
	if err != nil {
		return answer, fmt.Errorf("ceph %s: %w", r.Prefix, err)
	}
	return answer, nil
}

func (o *observer) readMonitors(seen *observation) error {
	status, err := ask[struct {
		cephdeploy.Quorum
		Monmap struct{ Mons []struct{ Name, Addr string } }
	}](o.conn, request{Prefix: "quorum_status"})
	seen.leader, seen.quorum, seen.monitors = status.Leader, status.Members, map[string]netip.Addr{}
	for _, monitor := range status.Monmap.Mons {
		socket, _, _ := strings.Cut(monitor.Addr, "/")
		address, parseErr := netip.ParseAddrPort(socket)
		seen.monitors[monitor.Name], err = address.Addr(), errors.Join(err, parseErr)
	}
	if err == nil && seen.leader == "" {
		return errors.New("they are holding an election")
	}
	return err
}

func (o *observer) readOSDs(seen *observation) error {
	osds, err := ask[[]struct {
		OSD, Up, In int
		UUID        string
		UpFrom      int `json:"up_from"`
	}](o.conn, request{Prefix: "osd info"})
	for _, osd := range osds {
		seen.osds = append(seen.osds,
			osdState{id: osd.OSD, uuid: osd.UUID, up: osd.Up == 1, in: osd.In == 1, upFrom: osd.UpFrom})
	}
	if err != nil {
		return err
	}
	tree, err := ask[struct {
		Nodes []struct {
			ID         int
			Name, Type string
			Children   []int
			TiB        float64 `json:"crush_weight"`
		}
	}](o.conn, request{Prefix: "osd tree"})
	for i, osd := range seen.osds {
		for _, node := range tree.Nodes {
			if node.ID == osd.id {
				seen.osds[i].bytes = int64(node.TiB * (1 << 40))
			} else if node.Type == "host" && slices.Contains(node.Children, osd.id) {
				seen.osds[i].host = node.Name
			}
		}
	}
	return err
}

func (o *observer) readPools(seen *observation) error {
	pools, err := ask[[]struct {
		ID           int    `json:"pool_id"`
		Name         string `json:"pool_name"`
		Size         int
		Groups       int                 `json:"pg_num_target"`
		Rule         int                 `json:"crush_rule"`
		Applications map[string]struct{} `json:"application_metadata"`
	}](o.conn, request{Prefix: "osd pool ls", Detail: "detail"})
	rules, rulesErr := ask[[]struct {
		ID   int    `json:"rule_id"`
		Name string `json:"rule_name"`
	}](o.conn, request{Prefix: "osd crush rule dump"})
	usage, usageErr := ask[struct {
		Pools []struct {
			ID    int
			Stats struct{ Stored int64 }
		}
	}](o.conn, request{Prefix: "df"})

	ruleNames, stored := map[int]string{}, map[int]int64{}
	for _, rule := range rules {
		ruleNames[rule.ID], seen.rules = rule.Name, append(seen.rules, rule.Name)
	}
	for _, pool := range usage.Pools {
		stored[pool.ID] = pool.Stats.Stored
	}
	for _, pool := range pools {
		seen.pools = append(seen.pools, poolState{
			id: pool.ID, name: pool.Name, size: pool.Size, groups: pool.Groups, rule: ruleNames[pool.Rule],
			hasApplication: len(pool.Applications) > 0, stored: stored[pool.ID],
		})
	}
	return errors.Join(err, rulesErr, usageErr)
}

func (o *observer) readRest(seen *observation) (err error) {
	seen.filesystems, err = ask[cephdeploy.FilesystemMap](o.conn, request{Prefix: "fs dump"})
	health, healthErr := ask[struct {
		Checks map[string]struct{ Muted bool }
	}](o.conn, request{Prefix: "health"})
	versions, versionsErr := ask[map[string]int](o.conn, request{Prefix: "osd versions"})
	tunables, tunablesErr := ask[struct {
		Tries int `json:"choose_total_tries"`
	}](o.conn, request{Prefix: "osd crush show-tunables"})
	seen.placementTries = tunables.Tries
	for code, check := range health.Checks {
		if !check.Muted {
			seen.checks = append(seen.checks, code)
		}
	}
	for version := range versions {
		seen.versions = append(seen.versions, version)
	}
	return errors.Join(err, healthErr, versionsErr, tunablesErr)
}

// readGroups leaves them out if it fails, so that all which needs no manager goes on.
func (o *observer) readGroups(seen *observation) {
	manager, _ := ask[struct{ Available bool }](o.conn, request{Prefix: "mgr stat"})
	if !manager.Available {
		return
	}
	// A monitor passes it on. Librados crashes if the manager answers a call of its own that has timed out.
	dump, _ := ask[struct {
		Groups []struct {
			PGID, State string
			Acting      []int
		} `json:"pg_stats"`
	}](o.conn, request{Prefix: "pg dump", Contents: []string{"pgs_brief"}})
	for _, group := range dump.Groups {
		pool, _, _ := strings.Cut(group.PGID, ".")
		id, _ := strconv.Atoi(pool) // an id that no pool has does no harm
		seen.groups = append(seen.groups, placementGroup{id, strings.Split(group.State, "+"), group.Acting})
	}
}
