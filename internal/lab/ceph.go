package lab

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"time"

	"golang.org/x/sync/errgroup"
)

const mgr = "mgr"

//go:embed ceph.conf.tmpl
var cephConfTemplate string

// Monitors returns the monitor addresses as the cluster file has them.
func (l *Lab) Monitors() []string {
	if l.Options.Msgr2Only {
		return []string{netip.AddrPortFrom(l.Address(CephHost), 3300).String()}
	}
	return []string{netip.AddrPortFrom(l.Address(CephHost), 6789).String()}
}

func (l *Lab) monHost() string {
	v2, v1 := netip.AddrPortFrom(l.Address(CephHost), 3300), netip.AddrPortFrom(l.Address(CephHost), 6789)
	if l.Options.Msgr2Only {
		return fmt.Sprintf("[v2:%s]", v2)
	}
	return fmt.Sprintf("[v2:%s,v1:%s]", v2, v1)
}

// configureCeph writes every key and configuration file, so that no daemon has to wait for another's.
func (l *Lab) configureCeph() error {
	var ring keyring
	ring.add("mon.", "mon", "allow *")
	ring.add("mgr.x", "mon", "allow profile mgr", "osd", "allow *")
	for id := range l.Options.OSDs {
		ring.add(fmt.Sprintf("osd.%d", id), "mon", "allow profile osd", "mgr", "allow profile osd", "osd", "allow *")
	}
	admin := Key{"admin", ring.add("client.admin", "mon", "allow *", "mgr", "allow *", "osd", "allow *")}
	err := l.createHome(ClientHost, 0, admin)
	for user, drivers := range map[string][]string{ControllerUser: l.ControllerNames(), NodeUser: l.NodeNames()} {
		key := Key{user, ring.add("client."+user, "mon", MonCaps, "osd", OSDCaps(Pools()...))}
		for _, name := range drivers {
			err = errors.Join(err, l.createDriverHome(name, user == ControllerUser, key))
		}
	}

	// Debian 13's Ceph looks for its classes relative to the working folder.
	classDirs, _ := filepath.Glob("/usr/lib/*/rados-classes") // the pattern is well formed
	var conf bytes.Buffer
	err = errors.Join(err, template.Must(template.New("ceph.conf").Parse(cephConfTemplate)).Execute(&conf, struct {
		Options

		FSID, MonHost, Address, AdminKey string
		ClassDirs                        []string
	}{l.Options, l.FSID, l.monHost(), l.Address(CephHost).String(), admin.UserKey, classDirs}))
	clusters := fmt.Appendf(nil, "[{\"clusterID\": %q, \"monitors\": [%q]}]\n", ClusterID, l.Monitors()[0])
	return errors.Join(err,
		os.WriteFile(l.path("ceph", "keyring"), []byte(ring.String()), 0o600),
		os.WriteFile(l.path("ceph.conf"), conf.Bytes(), 0o600),
		os.WriteFile(l.ClusterFile(), clusters, 0o644),
		os.Chmod(l.ClusterFile(), 0o644))
}

// startCeph returns once the pools take writes.
func (l *Lab) startCeph(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go l.watchCeph(ctx, cancel)

	steps, stepCtx := errgroup.WithContext(ctx)
	monUp := make(chan struct{})
	afterMon := func(argv ...string) error {
		select {
		case <-monUp:
			_, err := l.Output(stepCtx, argv...)
			return err
		case <-stepCtx.Done():
			return stepCtx.Err()
		}
	}
	steps.Go(func() error {
		if err := l.createMon(stepCtx); err != nil {
			return err
		}
		close(monUp)
		if err := l.awaitOSDsIfSeveral(stepCtx); err != nil {
			return err
		}
		if err := l.startCephDaemon(stepCtx, mgr); err != nil {
			return err
		}
		// In order, so that the pools have the same ids in every lab.
		for _, pool := range Pools() {
			if err := afterMon("ceph", "osd", "pool", "create", pool); err != nil {
				return err
			}
			steps.Go(func() error { return afterMon("rbd", "pool", "init", pool) })
		}
		return nil
	})
	for id, name := range l.OSDNames() {
		steps.Go(func() error {
			uuid := newUUID()
			if err := os.Mkdir(l.path("ceph", name), 0o700); err != nil {
				return err
			}
			if err := l.runOnCephHost(stepCtx, append(cephArgs(name), "--mkfs", "--no-mon-config", "--osd-uuid", uuid)...); err != nil {
				return err
			}
			if err := afterMon("ceph", "osd", "new", uuid, strconv.Itoa(id)); err != nil {
				return err
			}
			return l.startCephDaemon(stepCtx, name)
		})
	}
	err := steps.Wait()
	if ctx.Err() != nil {
		return fmt.Errorf("starting Ceph: %w", context.Cause(ctx))
	}
	return err
}

// awaitOSDsIfSeveral keeps placement groups from moving as OSDs come up. With one
// replica, Ceph 16 can leave one that has moved without a read lease for ever.
func (l *Lab) awaitOSDsIfSeveral(ctx context.Context) error {
	return poll(ctx, "the OSDs", func() (bool, error) {
		if l.Options.OSDs == 1 {
			return true, nil
		}
		var osds struct {
			Up int `json:"num_up_osds"`
			In int `json:"num_in_osds"`
		}
		text, err := l.Output(ctx, "ceph", "osd", "stat", "--format=json")
		if err == nil {
			err = json.Unmarshal([]byte(text), &osds)
		}
		return min(osds.Up, osds.In) == l.Options.OSDs, err
	})
}

// watchCeph reports a daemon that exits, since the commands that wait for it would wait for ever.
func (l *Lab) watchCeph(ctx context.Context, fail func(error)) {
	for ctx.Err() == nil {
		for _, name := range append(l.OSDNames(), Mon, mgr) {
			if p := l.daemon(name); p.Started != 0 && !p.Alive() {
				fail(l.withLog(name, fmt.Errorf("%s exited", name)))
			}
		}
		time.Sleep(200 * time.Millisecond)
	}
}

func (l *Lab) createMon(ctx context.Context) error {
	monmap := inside("ceph", "monmap")
	if err := l.runOnCephHost(ctx, "monmaptool", "--create", "--fsid", l.FSID, "--addv", "a", l.monHost(), monmap); err != nil {
		return err
	}
	if err := l.runOnCephHost(ctx, append(cephArgs(Mon), "--mkfs", "--monmap", monmap, "--keyring", inside("ceph", "keyring"))...); err != nil {
		return err
	}
	if err := l.startCephDaemon(ctx, Mon); err != nil {
		return err
	}
	return l.awaitMon(ctx)
}

func (l *Lab) runOnCephHost(ctx context.Context, argv ...string) error {
	cmd := l.commandOn(ctx, CephHost, argv...)
	cmd.Dir = l.path()
	_, err := output(cmd, argv)
	return err
}

func cephArgs(name string) []string {
	conf := "--conf=" + inside("ceph.conf")
	switch name {
	case Mon:
		return []string{"ceph-mon", conf, "--id=a"}
	case mgr:
		return []string{"ceph-mgr", conf, "--id=x"}
	default:
		return []string{"ceph-osd", conf, "--id=" + strings.TrimPrefix(name, "osd-")}
	}
}

func (l *Lab) startCephDaemon(ctx context.Context, name string) error {
	return l.startDaemon(ctx, CephHost, name, append(cephArgs(name), "--foreground")...)
}

func (l *Lab) awaitMon(ctx context.Context) error {
	return l.withLog(Mon, poll(ctx, "the monitor", func() (bool, error) {
		if !l.daemon(Mon).Alive() {
			return false, errors.New("the monitor exited")
		}
		_, err := l.Output(ctx, "rados", "lspools", "--client-mount-timeout=1")
		return err == nil, nil
	}))
}

// awaitHealthy waits until the manager has seen every placement group active, which takes every daemon.
func (l *Lab) awaitHealthy(ctx context.Context) error {
	return poll(ctx, "Ceph's manager and OSDs", func() (bool, error) {
		var status struct {
			OSDs struct {
				Up int `json:"num_up_osds"`
			} `json:"osdmap"`
			PGs struct {
				Bytes  int64 `json:"bytes_total"`
				States []struct {
					Name string `json:"state_name"`
				} `json:"pgs_by_state"`
			} `json:"pgmap"`
		}
		text, err := l.Output(ctx, "ceph", "status", "--format=json")
		if err == nil {
			err = json.Unmarshal([]byte(text), &status)
		}
		ready := err == nil && status.OSDs.Up == l.Options.OSDs && status.PGs.Bytes > 0
		for _, state := range status.PGs.States {
			ready = ready && strings.HasPrefix(state.Name, "active")
		}
		if !ready {
			time.Sleep(300 * time.Millisecond)
		}
		return ready, err
	})
}

// osdEpoch returns the map epoch since which an OSD has been up, or 0 if it is down.
func (l *Lab) osdEpoch(ctx context.Context, name string) (int, error) {
	var osd struct {
		Up    int `json:"up"`
		Since int `json:"up_from"`
	}
	text, err := l.Output(ctx, "ceph", "osd", "info", strings.Replace(name, "-", ".", 1), "--format=json")
	if err == nil {
		err = json.Unmarshal([]byte(text), &osd)
	}
	return osd.Up * osd.Since, err
}

func (l *Lab) running(daemons ...string) bool {
	return !slices.ContainsFunc(daemons, func(name string) bool { return !l.daemon(name).Alive() || l.marked(name, Freeze) })
}
