package volume

import "strings"

// Inherited reports whether another driver took the snapshot. Palisade puts the token in the name of its own.
func (s Snapshot) Inherited() bool { return !strings.HasSuffix(s.RBDName, "."+s.Token) }
