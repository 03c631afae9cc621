package volume

import "strings"

// PlainNodeNames turns each quoted id of the instance's nodes into the node's name. A node of another instance keeps
// its id, which shows that it is in another Kubernetes. So does an id in a command, which must name exactly one node.
func PlainNodeNames(message, instance string) string {
	if instance == "" {
		return message
	}
	parts := strings.Split(message, `"`)
	for i, part := range parts {
		if name, ours := strings.CutSuffix(part, "@"+instance); ours && i < len(parts)-1 && IsWord(name) {
			parts[i] = name
		}
	}
	return strings.Join(parts, `"`)
}

// WithPlainNodeNames is PlainNodeNames for an error, which keeps its kind.
func WithPlainNodeNames(err error, instance string) error {
	if err == nil {
		return nil
	}
	return reworded{err, PlainNodeNames(err.Error(), instance)}
}

type reworded struct {
	cause   error
	message string
}

func (r reworded) Error() string { return r.message }
func (r reworded) Unwrap() error { return r.cause }
