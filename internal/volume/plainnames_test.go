package volume

import "testing"

func TestPlainNodeNames(t *testing.T) {
	const command = ` fence it with "palisade release db --node a@1f0c"`
	err := WithPlainNodeNames(ErrRefused.Errorf(`nodes "a@1f0c" and "a@9e2d" have it;%s`, command), "1f0c")
	if want := `nodes "a" and "a@9e2d" have it;` + command; err.Error() != want || KindOf(err) != ErrRefused {
		t.Errorf("got %q, of the kind %q", err, KindOf(err))
	}
	if err := WithPlainNodeNames(nil, "1f0c"); err != nil {
		t.Errorf("no error became %v", err)
	}
}
