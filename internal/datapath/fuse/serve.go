package fuse

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/daemon"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Serve is the life of a mapper process. It serves one image as a file in dir until that is unmounted.
// It gets a Request, and reports its address. It gets true once that is registered, and reports that it serves.
func Serve(dir string, orders io.Reader, reports io.Writer) error {
	daemon.Become()
	file := &imageFile{RawFileSystem: gofuse.NewDefaultRawFileSystem(), dir: dirAt(dir)}
	requests, err := file.open(json.NewDecoder(orders), json.NewEncoder(reports))
	if err == nil {
		// If the plugin has died meanwhile, its successor unmounts the file.
		_ = json.NewEncoder(reports).Encode(daemon.Report{})
		if err := requests.serve(); err != nil {
			return err
		}
	} else {
		_ = json.NewEncoder(reports).Encode(daemon.Report{Kind: volume.KindOf(err), Error: err.Error()})
	}
	if file.fenced.Load() {
		return datapath.ErrFenced
	}
	if file.disk != nil {
		if err := file.disk.Close(); err != nil {
			return err
		}
	}
	return file.dir.Mark(daemon.CleanMark)
}

func (f *imageFile) open(orders *json.Decoder, reports *json.Encoder) (*loop, error) {
	var request datapath.Request
	if err := errors.Join(f.dir.Lock(), orders.Decode(&request)); err != nil {
		return nil, fmt.Errorf("the mapper could not start: %w", err)
	}
	_, f.noTrim = request.Options.MapOption("notrim")
	// For a discard librbd writes encrypted zeroes, so a trim would fill the image.
	f.noTrim = f.noTrim || request.Encrypted
	f.readOnly = request.ReadOnly
	login, err := request.LibrbdLogin()
	if err != nil {
		return nil, err
	}
	disk, err := rbd.Dial(login, request.WantsEncryption())
	if err != nil {
		return nil, err
	}
	var registered bool
	sendErr := reports.Encode(daemon.Report{Address: disk.Address()})
	receiveErr := orders.Decode(&registered)
	if sendErr != nil || receiveErr != nil || !registered {
		return nil, errors.New("the mapper's client was not registered")
	}
	f.disk = disk
	if err := disk.Open(request.Volume, request.ReadOnly); err != nil {
		return nil, err
	}
	requests, err := mountLoop(f, request.Pool+"/"+request.Image)
	if err != nil {
		return nil, fmt.Errorf("mount the image's file: %w", err)
	}
	return requests, nil
}
