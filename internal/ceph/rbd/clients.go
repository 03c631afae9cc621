package rbd

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ceph/go-ceph/rados"
	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

const (
	lockName = "rbd_lock"
	// The kernel numbers its watches from here; librbd uses pointers.
	firstKernelCookie = 0xffff000000000000
)

func headerOf(imageID string) string { return "rbd_header." + imageID }

// Clients are the watchers of an image, and the holder of its lock.
type Clients Image

// List returns the clients that watch an image or hold its lock. An image that has lost its parent counts as gone:
// nobody can open it again, and its volume must still be detached and deleted.
func (c Clients) List() ([]entity.User, error) {
	watchers, err := reading(Image(c), "list the watchers of", (*librbd.Image).ListWatchers)
	if err != nil {
		return nil, asNotFound(err)
	}
	users, err := c.lockers()
	if err != nil {
		return nil, err
	}
	for _, watcher := range watchers {
		address, err := entity.ParseAddress(watcher.Addr)
		if err != nil {
			return nil, err
		}
		at := slices.IndexFunc(users, func(u entity.User) bool { return u.Address == address })
		if at < 0 {
			at = len(users)
			users = append(users, entity.User{Address: address, Name: clientName(uint64(watcher.Id))})
		}
		users[at].Watching = true
		users[at].Kernel = watcher.Cookie >= firstKernelCookie
	}
	return users, nil
}

// None reports whether nobody watches an image or holds its lock. For an unused image it is ten times
// quicker than List, as it opens no image. For one that is in use it can take a second.
func (c Clients) None() (bool, error) {
	lockers, err := c.lockers()
	if err != nil || len(lockers) > 0 {
		return false, err
	}
	answered, silent, err := c.Pool.Notify(headerOf(c.ID), nil, time.Second)
	return err == nil && len(answered)+len(silent) == 0, asNotFound(err)
}

// lockers avoids Image.ListLockers, which turns an error into "no lockers".
func (c Clients) lockers() (users []entity.User, err error) {
	err = Image(c).call("list the lockers of", func() error {
		lock, err := c.Pool.IO().ListLockers(headerOf(c.ID), lockName)
		if err != nil {
			return err
		}
		for at, client := range lock.Clients {
			address, err := entity.ParseAddress(lock.Addrs[at])
			if err != nil {
				return err
			}
			cookie, managed := strings.CutPrefix(lock.Cookies[at], "auto ")
			watch, _ := strconv.ParseUint(cookie, 10, 64)
			users = append(users, entity.User{
				Address: address, Name: client, Locking: true, LockID: lock.Cookies[at],
				Kernel: managed && watch >= firstKernelCookie,
			})
		}
		return nil
	})
	return users, err
}

// BreakLock breaks the image's lock if that client holds it. It blocklists nobody.
func (c Clients) BreakLock(address entity.Address) error {
	lockers, err := c.lockers()
	if err != nil {
		return ceph.Ignore(err, syscall.ENOENT)
	}
	for _, locker := range lockers {
		if locker.Address != address {
			continue
		}
		return c.Pool.Call("break the lock of "+string(address), func() error {
			code, err := c.Pool.IO().BreakLock(headerOf(c.ID), lockName, locker.Name, locker.LockID)
			if err != nil {
				return err
			}
			return ceph.Ignore(ceph.Result(code), syscall.ENOENT) // go-ceph returns some failures as a code alone
		})
	}
	return nil
}

// Ping returns the names of the image's watchers that answer in time. Both
// librbd and krbd take an empty notification as a hint to reread the header.
func (c Clients) Ping(timeout time.Duration) ([]string, error) {
	acks, _, err := c.Pool.Notify(headerOf(c.ID), nil, timeout)
	return namesOf(acks), asNotFound(err)
}

// MirrorDaemons returns the names of the rbd-mirror clients of this pool: they watch one object.
func MirrorDaemons(p *ceph.Pool) ([]string, error) {
	acks, silent, err := p.Notify("rbd_mirroring", nil, time.Second)
	names := namesOf(acks)
	for _, missed := range silent {
		names = append(names, clientName(uint64(missed.NotifierID)))
	}
	return names, ceph.Ignore(err, syscall.ENOENT)
}

func namesOf(acks []rados.NotifyAck) (names []string) {
	for _, ack := range acks {
		names = append(names, clientName(uint64(ack.NotifierID)))
	}
	return names
}

func clientName(id uint64) string { return fmt.Sprintf("client.%d", id) }
