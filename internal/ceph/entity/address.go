// Package entity names the clients of a Ceph cluster. It needs no librados, so pure code can use it.
package entity

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// Address names one Ceph client, as in 10.0.0.2:0/1454419385.
type Address string

const maxAddressLength = 256

// ParseAddress reads an address in any form that Ceph or the kernel prints, and returns the one form used here.
func ParseAddress(text string) (Address, error) {
	bare := strings.TrimSpace(text)
	if strings.HasPrefix(bare, "[v") { // a vector of one client's addresses
		bare, _, _ = strings.Cut(strings.TrimSuffix(bare[1:], "]"), ",")
	}
	for _, protocol := range []string{"v1:", "v2:", "any:"} {
		bare = strings.TrimPrefix(bare, protocol)
	}
	socket, nonceText, _ := strings.Cut(bare, "/")
	hostPort, socketErr := netip.ParseAddrPort(socket)
	nonce, nonceErr := strconv.ParseUint(nonceText, 10, 32)
	if len(text) > maxAddressLength || socketErr != nil || nonceErr != nil || hostPort.Addr().Zone() != "" {
		return "", fmt.Errorf("%.80q is not a Ceph client address such as 10.0.0.2:0/1454419385", text)
	}
	return Address(fmt.Sprintf("%s/%d", hostPort, nonce)), nil
}

// Host returns the IP address.
func (a Address) Host() string {
	socket, _, _ := strings.Cut(string(a), "/")
	hostPort, _ := netip.ParseAddrPort(socket)
	return hostPort.Addr().String()
}

// CheckSingle refuses an address that is not exactly one client's.
func (a Address) CheckSingle() error {
	parsed, err := ParseAddress(string(a))
	switch {
	case err != nil:
		return err
	case parsed != a:
		return fmt.Errorf("client address %q should be written %s", a, parsed)
	case strings.HasSuffix(string(a), "/0"):
		return fmt.Errorf("client address %s has nonce 0, which stands for its whole host", a)
	}
	return nil
}
