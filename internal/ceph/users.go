package ceph

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ceph/go-ceph/rados"
	"github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/fencing/record"
)

const (
	lockName = "rbd_lock"
	// The kernel numbers its watches from here; librbd uses pointers.
	firstKernelCookie = 0xffff000000000000
)

func headerOf(imageID string) string { return "rbd_header." + imageID }

// Users returns the clients that watch an image or hold its lock.
func (p *Pool) Users(imageID string) ([]record.User, error) {
	watchers, err := reading(p, imageID, "list the watchers of", (*rbd.Image).ListWatchers)
	if err != nil {
		return nil, err
	}
	users, err := p.lockers(imageID)
	if err != nil {
		return nil, err
	}
	for _, watcher := range watchers {
		address, err := record.ParseAddress(watcher.Addr)
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(users, func(u record.User) bool { return u.Address == address })
		if i < 0 {
			i, users = len(users), append(users, record.User{Address: address, Name: clientName(uint64(watcher.Id))})
		}
		users[i].Watching, users[i].Kernel = true, watcher.Cookie >= firstKernelCookie
	}
	return users, nil
}

// Unused reports whether nobody watches an image or holds its lock. For one that is, it is ten times
// quicker than Users, as it opens no image. For another it can take a second.
func (p *Pool) Unused(imageID string) (bool, error) {
	lockers, err := p.lockers(imageID)
	if err != nil || len(lockers) > 0 {
		return false, err
	}
	answered, silent, err := p.notify(headerOf(imageID), nil, time.Second)
	return err == nil && len(answered)+len(silent) == 0, err
}

// lockers avoids Image.ListLockers, which turns an error into "no lockers".
func (p *Pool) lockers(imageID string) (users []record.User, err error) {
	err = p.call("list the lockers of image "+imageID, func() error {
		lock, err := p.io.ListLockers(headerOf(imageID), lockName)
		if err != nil {
			return err
		}
		for i, client := range lock.Clients {
			address, err := record.ParseAddress(lock.Addrs[i])
			if err != nil {
				return err
			}
			cookie, managed := strings.CutPrefix(lock.Cookies[i], "auto ")
			watch, _ := strconv.ParseUint(cookie, 10, 64)
			users = append(users, record.User{
				Address: address, Name: client, Locking: true, LockID: lock.Cookies[i], Kernel: managed && watch >= firstKernelCookie,
			})
		}
		return nil
	})
	return users, err
}

// BreakLock breaks the image's lock if that client holds it. It blocklists nobody.
func (p *Pool) BreakLock(imageID string, address record.Address) error {
	lockers, err := p.lockers(imageID)
	if err != nil {
		return ignore(err, syscall.ENOENT)
	}
	for _, locker := range lockers {
		if locker.Address != address {
			continue
		}
		return p.call("break the lock of "+string(address), func() error {
			code, err := p.io.BreakLock(headerOf(imageID), lockName, locker.Name, locker.LockID)
			if err != nil {
				return err
			}
			return ignore(result(code), syscall.ENOENT) // go-ceph returns some failures as a code alone
		})
	}
	return nil
}

// Ping returns the names of the image's watchers that answer in time. Both
// librbd and krbd take an empty notification as a hint to reread the header.
func (p *Pool) Ping(imageID string, timeout time.Duration) ([]string, error) {
	acks, _, err := p.notify(headerOf(imageID), nil, timeout)
	return namesOf(acks), err
}

// MirrorDaemons returns the names of the rbd-mirror clients of this pool: they watch one object.
func (p *Pool) MirrorDaemons() ([]string, error) {
	acks, silent, err := p.notify("rbd_mirroring", nil, time.Second)
	names := namesOf(acks)
	for _, missed := range silent {
		names = append(names, clientName(uint64(missed.NotifierID)))
	}
	return names, ignore(err, syscall.ENOENT)
}

func namesOf(acks []rados.NotifyAck) (names []string) {
	for _, ack := range acks {
		names = append(names, clientName(uint64(ack.NotifierID)))
	}
	return names
}

func clientName(id uint64) string { return fmt.Sprintf("client.%d", id) }
