package ceph

import "strings"

// ObjectsAfter returns what follows the prefix in each object name that has it. It is slow in a large pool.
func (p *Pool) ObjectsAfter(prefix string) (suffixes []string, _ error) {
	err := p.Call("list the objects of pool "+p.Name, func() error {
		return p.io.ListObjects(func(object string) {
			if suffix, found := strings.CutPrefix(object, prefix); found {
				suffixes = append(suffixes, suffix)
			}
		})
	})
	return suffixes, err
}
