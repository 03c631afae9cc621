package entity

import "fmt"

// User is a client that watches an image, holds its lock, or both.
type User struct {
	Address Address
	// Name is Ceph's, as in client.4123.
	Name     string
	Watching bool
	Locking  bool
	LockID   string
	// Kernel is set for krbd, which its watch and lock cookies give away.
	Kernel bool
}

func (u User) String() string {
	if u.Locking {
		return fmt.Sprintf("client %s (%s, lock id %q)", u.Address, u.Name, u.LockID)
	}
	return fmt.Sprintf("client %s (%s, watching, no lock)", u.Address, u.Name)
}
