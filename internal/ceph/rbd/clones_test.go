package rbd

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func sized(field []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(field))), field...)
}

func TestListOfClonesIsReadWholeOrNotAtAll(t *testing.T) {
	pool := binary.LittleEndian.AppendUint64(nil, 7)
	reply := slices.Concat([]byte{2, 0, 0, 0},
		[]byte{1, 1}, sized(slices.Concat(pool, sized([]byte("10ab")))),
		[]byte{2, 1}, sized(slices.Concat(pool, sized([]byte("20cd")), sized([]byte("tenant")))))
	want := []volume.ID{
		{Place: volume.Place{Cluster: "lab", Pool: 7}, Image: "10ab"},
		{Place: volume.Place{Cluster: "lab", Pool: 7, Namespace: "tenant"}, Image: "20cd"},
	}
	if got, err := decodeChildren("lab", reply); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v, want %v", got, err, want)
	}
	for length := range reply {
		if got, err := decodeChildren("lab", reply[:length]); err == nil {
			t.Errorf("the first %d bytes read as %v", length, got)
		}
	}
}
