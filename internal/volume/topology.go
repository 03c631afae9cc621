package volume

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// CephDomain is the domain that every node which runs the plugin has, with the value "true".
const CephDomain = "ceph"

// Segment is a set of nodes, as values by domain, such as zone=a.
type Segment map[string]string

// Everywhere returns the segment of all nodes that run the plugin.
func Everywhere() Segment { return Segment{CephDomain: "true"} }

// Domain returns the domain of a node label: its last part.
func Domain(label string) string { return label[strings.LastIndexByte(label, '/')+1:] }

// SegmentOf picks a driver's own labels out of CSI topology segments.
func SegmentOf(driver string, labels map[string]string) Segment {
	segment := Segment{}
	for label, value := range labels {
		if domain, ours := strings.CutPrefix(label, labelPrefix(driver)); ours {
			segment[domain] = value
		}
	}
	return segment
}

// Labels is the inverse of SegmentOf.
func (s Segment) Labels(driver string) map[string]string {
	labels := make(map[string]string, len(s))
	for domain, value := range s {
		labels[labelPrefix(driver)+domain] = value
	}
	return labels
}

func labelPrefix(driver string) string { return "topology." + driver + "/" }

// Covers reports whether the nodes of inner are all in s.
func (s Segment) Covers(inner Segment) bool {
	for domain, value := range s {
		if domain != CephDomain && inner[domain] != value {
			return false
		}
	}
	return true
}

func (s Segment) String() string {
	pairs := make([]string, 0, len(s))
	for _, domain := range slices.Sorted(maps.Keys(s)) {
		pairs = append(pairs, domain+"="+s[domain])
	}
	return "{" + strings.Join(pairs, ",") + "}"
}

// Placement is a pool and the nodes that may use its volumes.
type Placement struct {
	Pool     string
	DataPool string
	Topology Segment
}

// Place picks the pool and topology for a new volume. Wanted holds the
// preferred segments, then the requisite ones.
func (c Class) Place(wanted []Segment) (Placement, error) {
	if len(c.ConstrainedPools) == 0 && c.PinTo == "" {
		return Placement{Pool: c.Pool, DataPool: c.DataPool, Topology: Everywhere()}, nil
	}
	if len(wanted) == 0 && c.PinTo == "" {
		return c.ConstrainedPools[0], nil
	}
	for _, segment := range wanted {
		if placement, ok := c.placeIn(segment); ok {
			return placement, nil
		}
	}
	var offers []string
	for _, pool := range c.ConstrainedPools {
		offers = append(offers, fmt.Sprintf("pool %s in %s", pool.Pool, pool.Topology))
	}
	if c.PinTo != "" {
		offers = append(offers, fmt.Sprintf(
			"pinTo: %s, which needs nodes that report the domain %q (--domain-labels)", c.PinTo, c.PinTo))
	}
	return Placement{}, ErrExhausted.Errorf("no topology fits: the request asks for %v, and the class has %s",
		wanted[:min(len(wanted), 16)], strings.Join(offers, ", "))
}

func (c Class) placeIn(segment Segment) (Placement, bool) {
	placement := Placement{Pool: c.Pool, DataPool: c.DataPool, Topology: Segment{}}
	if len(c.ConstrainedPools) > 0 {
		i := slices.IndexFunc(c.ConstrainedPools, func(p Placement) bool { return p.Topology.Covers(segment) })
		if i < 0 {
			return Placement{}, false
		}
		placement = c.ConstrainedPools[i]
		placement.Topology = maps.Clone(placement.Topology)
	}
	if c.PinTo != "" {
		if segment[c.PinTo] == "" {
			return Placement{}, false
		}
		placement.Topology[c.PinTo] = segment[c.PinTo]
	}
	if c.PoolPrefix != "" {
		placement.Pool = c.PoolPrefix + segment[c.PinTo]
	}
	return placement, true
}

// ExplainMissingPool turns the error for a pool that does not exist into one that sends the claim to another node,
// if the class has a pool for only some of them.
func (c Class) ExplainMissingPool(placement Placement, err error) error {
	if c.PoolPrefix == "" || KindOf(err) != ErrInvalid {
		return err
	}
	return ErrExhausted.Errorf("%s has no storage of its own: there is no pool %s", placement.Topology, placement.Pool)
}

func parseConstrainedPools(name, text string) ([]Placement, error) {
	const form = `[{"poolName":"p","dataPool":"optional","domainSegments":[{"domainLabel":"zone","value":"a"}]}]`
	var entries []struct {
		PoolName       string
		DataPool       string
		DomainSegments []struct{ DomainLabel, Value string }
	}
	if err := json.Unmarshal([]byte(text), &entries); err != nil {
		return nil, ErrInvalid.Errorf("%s: %w; the form is %s", name, err, form)
	}
	if len(entries) == 0 {
		return nil, ErrInvalid.Errorf("%s must be one list of at least one pool: %s", name, form)
	}
	pools := make([]Placement, len(entries))
	for i, entry := range entries {
		field := fmt.Sprintf("%s[%d]", name, i)
		pool := Placement{Pool: Clean(entry.PoolName), DataPool: Clean(entry.DataPool), Topology: Segment{}}
		if err := CheckWord(field+".poolName", pool.Pool); err != nil {
			return nil, err
		}
		if err := CheckWord(field+".dataPool", pool.DataPool); pool.DataPool != "" && err != nil {
			return nil, err
		}
		for _, segment := range entry.DomainSegments {
			domain, value := Domain(Clean(segment.DomainLabel)), Clean(segment.Value)
			if _, twice := pool.Topology[domain]; twice || !IsWord(domain) || !IsWord(value) {
				return nil, ErrInvalid.Errorf("%s.domainSegments has %.64q=%.64q: "+
					"each needs a label of its own and a value: %s", field, domain, value, form)
			}
			pool.Topology[domain] = value
		}
		if len(pool.Topology) == 0 {
			return nil, ErrInvalid.Errorf("%s has no domainSegments: the form is %s", field, form)
		}
		pools[i] = pool
	}
	return pools, checkPoolKeys(name, text)
}

// checkPoolKeys refuses a misspelled key in an entry of topologyConstrainedPools, and warns of any other unknown one.
func checkPoolKeys(name, text string) error {
	known := []string{"poolName", "dataPool", "domainSegments"}
	var entries []map[string]json.RawMessage
	if err := json.Unmarshal([]byte(text), &entries); err != nil {
		return ErrInvalid.Errorf("%s: %w", name, err)
	}
	var warning error
	for _, entry := range entries {
		for _, key := range slices.Sorted(maps.Keys(entry)) {
			switch meant := nearMiss(key, known); {
			case meant == "":
				warning = ignored(fmt.Sprintf("has the unknown key %.64q, which is ignored", key))
			case !strings.EqualFold(key, meant): // package json takes any case
				return unknown(name+" key", key, known)
			}
		}
	}
	return warning
}
