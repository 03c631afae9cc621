package ceph

import (
	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// DataConn is a Ceph client that carries one volume's I/O and nothing else, so that it can be blocklisted alone.
type DataConn struct{ conn }

// DialData makes the client, with those options and the newest OSD map.
func DialData(login Login, options map[string]string) (*DataConn, error) {
	c := &DataConn{conn{login: login}}
	if err := c.connect(data, options); err != nil {
		return nil, err
	}
	return c, c.explain(c.rados.WaitForLatestOSDMap(), "wait for the OSD map")
}

// Address returns the client's address.
func (c *DataConn) Address() entity.Address { return c.address }

// Rados returns go-ceph's handle.
func (c *DataConn) Rados() *rados.Conn { return c.rados }

// Explain gives an error of this client its context and kind.
func (c *DataConn) Explain(err error, doing string) error { return c.explain(err, doing) }
