package ceph

import (
	"errors"
	"net/netip"
	"regexp"
	"strconv"
	"time"
)

// ErrHostBlocklisted is in the error of a call from a host whose every client Ceph refuses.
//
//nolint:staticcheck // it starts with a name
var ErrHostBlocklisted = errors.New("Ceph has blocklisted this whole host")

// Ceph lists a host as 10.0.0.2:0/0 and a range as cidr:10.0.0.0:0/24, each with its expiry.
var blocklistLine = regexp.MustCompile(`(?m)^(cidr:)?(?:v[12]:|any:)?(\S+)/(\d+) `)

// HostEntry returns the blocklist entry that covers every client of a host, or "". Palisade makes no such entry.
func (l *Link) HostEntry(host string) (string, error) {
	// As text, since each release has another JSON for the ranges.
	listing, err := l.command(command{Prefix: "osd blocklist ls"})
	return findHostEntry(string(listing), host), l.needsCap(err)
}

func findHostEntry(listing, host string) string {
	wanted, _ := netip.ParseAddr(host)
	for _, line := range blocklistLine.FindAllStringSubmatch(listing, -1) {
		socket, err := netip.ParseAddrPort(line[2])
		if err != nil {
			continue
		}
		isRange := line[1] != ""
		number, _ := strconv.Atoi(line[3])
		if covered := netip.PrefixFrom(socket.Addr(), number); isRange && covered.Contains(wanted) {
			return covered.String()
		}
		if !isRange && number == 0 && socket == netip.AddrPortFrom(wanted, 0) {
			return socket.String() + "/0"
		}
	}
	return ""
}

// hostBanPause is the time between two connections from a host that is blocklisted whole.
const hostBanPause = 5 * time.Second

// hostBan is an entry for this whole host, as a cluster's monitors last showed it.
type hostBan struct {
	entry string
	seen  time.Time
}

// lookForHostBan is for a connection that was found blocklisted. The monitors still answer it.
func (l *Link) lookForHostBan() {
	if entry, _ := l.HostEntry(l.address.Host()); entry != "" { // with no answer, the next connection finds out
		client := l.session.client
		client.mu.Lock()
		defer client.mu.Unlock()
		client.hostBans[l.login.Cluster.ID] = hostBan{entry: entry, seen: time.Now()}
	}
}

// check refuses a new connection that Ceph would only blocklist too.
func (b hostBan) check(cluster Cluster) error {
	if time.Since(b.seen) < hostBanPause {
		return unavailable("%w in %s, with the entry %s, which is not Palisade's", ErrHostBlocklisted, cluster, b.entry)
	}
	return nil
}
