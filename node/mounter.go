package node

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/fuse"
	"github.com/palisade-csi/palisade/internal/datapath/krbd"
	"github.com/palisade-csi/palisade/internal/volume"
)

// chooseMounter returns the data path that the node tries first for volumes whose class leaves the choice open.
func (s *Service) chooseMounter() (volume.Mounter, error) {
	if chosen := s.config.Mounter; chosen != volume.AutoMounter {
		slog.Info("data path set", "mounter", chosen)
		return chosen, s.probe(chosen)
	}
	krbdErr := s.probe(volume.KRBD)
	if krbdErr == nil {
		return volume.KRBD, nil
	}
	if err := s.probe(volume.FUSE); err != nil {
		return "", fmt.Errorf("no data path works: %w", errors.Join(krbdErr, err))
	}
	slog.Info("data path chosen", "mounter", volume.FUSE, "because", krbdErr)
	return volume.FUSE, nil
}

// usualMounter returns the data path that the node reports: that of volumes which use the driver's own key.
func (s *Service) usualMounter() volume.Mounter {
	if s.config.Mounter != volume.AutoMounter || s.preferred != volume.KRBD {
		return s.preferred
	}
	// A key that cannot be read yet is the heartbeat's to report.
	if login, err := s.config.Ceph.Login("", nil); err == nil {
		if err := (krbd.Mapper{}).CheckKey(login); err != nil {
			slog.Warn("data path chosen", "mounter", volume.FUSE, "because", err)
			return volume.FUSE
		}
	}
	slog.Info("data path chosen", "mounter", volume.KRBD)
	return volume.KRBD
}

func (s *Service) probe(mounter volume.Mounter) error {
	if mounter == volume.KRBD {
		return krbd.Mapper{}.Probe()
	}
	return s.fuse.Probe()
}

// mounterFor returns the data path for one staging. Keys and Ceph's settings differ by volume, and change.
func (s *Service) mounterFor(request datapath.Request) (volume.Mounter, error) {
	options := request.Options
	first, mayChange := options.Mounter, options.TryOtherMounters
	asker, remedy := "the class asks for", `set mounter: auto or tryOtherMounters: "true"`
	if first == volume.AutoMounter {
		first, mayChange = s.preferred, mayChange || s.config.Mounter == volume.AutoMounter
		asker, remedy = "the node plugin's --mounter asks for", "set it (node.mounter in Helm) to auto"
	}
	obstacle := s.obstacle(first, request)
	if obstacle == nil {
		return first, nil
	}
	if !mayChange {
		return "", volume.ErrRefused.Errorf("%s mounter %s, which node %q cannot use (%w): %s",
			asker, first, s.config.NodeID, obstacle, remedy)
	}
	other := volume.FUSE
	if first == volume.FUSE {
		other = volume.KRBD
	}
	if err := s.obstacle(other, request); err != nil {
		return "", volume.ErrRefused.Errorf("node %q can use neither %s (%w) nor %s (%w)",
			s.config.NodeID, first, obstacle, other, err)
	}
	slog.Warn("data path chosen", "volume", request.Volume.String(), "mounter", other, "because", obstacle)
	return other, nil
}

// obstacle returns why a data path cannot serve the request, or nil.
func (s *Service) obstacle(mounter volume.Mounter, request datapath.Request) error {
	if err := s.probe(mounter); err != nil || mounter != volume.KRBD {
		return err
	}
	return krbd.Mapper{}.Supports(request)
}

func (s *Service) mapperOf(a *attachment) datapath.Mapper {
	if a.Mounter == volume.KRBD {
		return krbd.Mapper{HostCgroups: s.config.HostCgroups}
	}
	return s.fuseIn(s.folderOf(a))
}

func (s *Service) fuseIn(folder string) fuse.Mapper {
	return fuse.Mapper{Dir: filepath.Join(folder, "fuse"), HostCgroups: s.config.HostCgroups}
}

func (s *Service) folderOf(a *attachment) string { return cmp.Or(a.Folder, s.state.current) }
