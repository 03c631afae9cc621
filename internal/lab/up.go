package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
	"github.com/palisade-csi/palisade/internal/lab/proc"
)

const (
	upTimeout = 5 * time.Minute
	watchdog  = "watchdog"
)

// Up starts a lab and returns when all of it is ready. The lab outlives ctx and the caller, until Down.
// If Up fails it leaves only logs.
func Up(ctx context.Context, o Options) (*Lab, error) {
	if err := o.complete(); err != nil {
		return nil, err
	}
	programs, err := o.preflight(ctx)
	if err != nil {
		return nil, err
	}
	images, err := o.prepareImages(ctx)
	if err != nil {
		return nil, err
	}
	l, err := claim(o)
	if err != nil {
		return nil, err
	}
	l.Images = images
	ctx, cancel := context.WithTimeout(ctx, upTimeout)
	defer cancel()
	if err := l.start(ctx, programs); err != nil {
		return nil, errors.Join(err, l.Down(ctx), l.folder.Close())
	}
	return l, nil
}

// claim makes the lab's folders. Of two callers with one folder, one wins.
func claim(o Options) (*Lab, error) {
	if err := os.MkdirAll(o.Dir, 0o755); err != nil {
		return nil, err
	}
	l, err := locate(o.Dir)
	if err != nil {
		return nil, err
	}
	if err := os.Mkdir(l.path(), 0o755); err != nil {
		defer l.folder.Close()
		switch {
		case !errors.Is(err, fs.ErrExist):
			return nil, err
		case errors.Is(l.load(), ErrNotUp):
			return nil, fmt.Errorf("%s exists and is not a lab's: choose another folder", l.path())
		default:
			return nil, fmt.Errorf("a lab is already up in %s: take it down with \"palisade-lab down --dir %s\"", l.dir, l.dir)
		}
	}
	l.manifest = manifest{Options: o, FSID: cephdeploy.NewUUID()}
	return l, nil
}

func (l *Lab) start(ctx context.Context, programs []string) error {
	if err := l.furnish(ctx, programs); err != nil {
		return err
	}
	if err := l.createSwitch(ctx); err != nil {
		return err
	}
	for _, host := range append(l.monitorHosts(), CephHost, ClientHost) {
		if err := l.plugIn(ctx, host); err != nil {
			return err
		}
	}
	if err := l.configureCeph(ctx); err != nil {
		return err
	}

	l.Options.Progress("starting Ceph")
	drivers := slices.Concat(l.ControllerNames(), l.NodeNames())
	machines, machineCtx := errgroup.WithContext(ctx)
	machines.Go(func() error { return l.startCeph(machineCtx) })
	for _, name := range drivers {
		machines.Go(func() error { return l.boot(machineCtx, name) })
	}
	if err := machines.Wait(); err != nil {
		return err
	}

	l.Options.Progress("starting " + strings.Join(drivers, ", "))
	services, ctx := errgroup.WithContext(ctx)
	services.Go(func() error { return l.awaitHealthy(ctx) })
	services.Go(func() error { return l.awaitVolumesModule(ctx) })
	for _, name := range drivers {
		services.Go(func() error {
			if err := l.startDriver(ctx, name); err != nil {
				return err
			}
			return l.AwaitReady(ctx, name)
		})
	}
	return services.Wait()
}

// furnish fills the folder. The programs are copied, so a rebuild does not change a running lab.
func (l *Lab) furnish(ctx context.Context, programs []string) error {
	text, err := json.MarshalIndent(l.manifest, "", "  ")
	if err != nil {
		return err
	}
	err = os.WriteFile(l.path("lab.json"), text, 0o644)
	for _, dir := range []string{l.path("bin"), l.path("netns"), l.path("pids"), l.path("ceph"), filepath.Join(l.dir, "logs")} {
		err = errors.Join(err, os.MkdirAll(dir, 0o755))
	}
	// Whatever the umask, controllers must get in.
	if err := errors.Join(err, os.Chmod(l.path(), 0o755), os.Chmod(l.path("bin"), 0o755)); err != nil {
		return err
	}
	// Copied by another process: a file that this one had open for writing during a fork could not be run (ETXTBSY).
	argv := slices.Concat([]string{"install", "-m", "755", "-t", l.path("bin"), "--"}, programs)
	if _, err := output(exec.CommandContext(ctx, argv[0], argv[1:]...), argv); err != nil {
		return err
	}
	if l.Options.DownOnExit {
		return l.startWatchdog(ctx)
	}
	return nil
}

func (l *Lab) startWatchdog(ctx context.Context) error {
	collar, leash, err := os.Pipe()
	if err != nil {
		return err
	}
	defer collar.Close()
	l.leash = leash
	cmd := exec.CommandContext(context.WithoutCancel(ctx), l.path("bin", "palisade-lab"), "watchdog", "--dir="+l.dir)
	cmd.Stdin, cmd.Dir = collar, "/"
	process, err := proc.Start(cmd, l.LogPath(watchdog))
	if err != nil {
		return err
	}
	return process.Save(l.pidFile(watchdog))
}
