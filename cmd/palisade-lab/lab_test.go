package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
	"github.com/palisade-csi/palisade/internal/lab/proc"
)

func TestBadArgumentsAreNamedAndLeaveNothing(t *testing.T) {
	sh := newShell(t)
	for args, want := range map[string]string{
		"up":                                "give --dir",
		"up --dir x --nodes 0":              "at least 1",
		"up --dir x --nodes 1000":           "nodes is 1000: it must be from 1 to 32",
		"up --dir x --osds -1":              "osds is -1",
		"up --dir x --monitors 0":           "at least 1",
		"up --dir x --monitors 8":           "monitors is 8: it must be from 1 to 7",
		"up --dir x --replicas 9":           "replicas is 9",
		"up --dir x --replicas 3 --osds 2":  "3 replicas need as many OSDs",
		"up --dir x --kernel 4.19":          `unknown kernel "4.19": use one of [5.10 6.1 6.12 7]`,
		"up --dir x --mounter nbd":          "use fuse or krbd",
		"up --dir x --takeover-after -1s":   "cannot be negative",
		"up --dir x --node 1":               "unknown flag: --node",
		"exec --dir x":                      "needs a command",
		"exec --dir x -- true":              "no lab is up in x",
		"exec --dir . -- true":              "no lab is up in " + sh.cwd,
		"fault --dir x cut":                 "needs a kind and a target",
		"fault --dir x cut node-1":          "no lab is up",
		"down":                              "give --dir",
		"sideways":                          "unknown command",
		"up --dir /proc/version/impossible": "not a directory",
	} {
		if output, status := sh.try(strings.Fields(args)...); status != 1 || !strings.Contains(output, want) {
			t.Errorf("%s: exit status %d and %q, want 1 and %q", args, status, output, want)
		}
	}
	if left, _ := os.ReadDir(sh.cwd); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestAFolderThatIsNoLabIsLeftAlone(t *testing.T) {
	sh := newShell(t)
	precious := filepath.Join(sh.cwd, "run", "precious")
	check(t, os.MkdirAll(precious, 0o755))
	if output, status := sh.try("up", "--dir", "."); status != 1 || !strings.Contains(output, "is not a lab's") {
		t.Errorf("up: exit status %d and %q", status, output)
	}
	sh.run(t, "down", "--dir", ".")
	sh.run(t, "down", "--dir", "missing")
	_, err := os.Stat(precious)
	check(t, err)
}

func TestAFailedUpSaysWhyAndCleansUp(t *testing.T) {
	sh := newShell(t)
	t.Cleanup(func() { sh.run(t, "down", "--dir", "lab") })
	output, status := sh.try("up", "--dir", "lab", "--nodes=1", "--node-arg=--no-such-flag")
	if status != 1 || !strings.Contains(output, "node-1 exited") || !strings.Contains(output, "no-such-flag") {
		t.Errorf("exit status %d and %q, want 1 and the plugin's complaint", status, output)
	}
	expectNoTraces(t, sh.cwd)
}

// twoLabs are a lab to break and a bystander. The first's path is relative, too long for a socket, and begins with
// the second's.
type twoLabs struct {
	shell

	dir, otherDir string
	lab, other    *lab.Lab
}

func TestTwoLabs(t *testing.T) {
	s := &twoLabs{shell: newShell(t), dir: "lab with, " + strings.Repeat("long", 25), otherDir: "lab"}
	var started sync.WaitGroup
	for dir, flags := range map[string][]string{
		s.dir:      {"--controllers=2"},
		s.otherDir: {"--nodes=1", "--osds=2", "--ipv6-only", "--msgr2-only"},
	} {
		t.Cleanup(func() { s.run(t, "down", "--dir", dir) })
		started.Go(func() {
			if output, status := s.try(append([]string{"up", "--dir", dir}, flags...)...); status != 0 {
				t.Errorf("up %v: %s", flags, output)
			}
		})
	}
	started.Wait()
	var err error
	s.lab, err = lab.Open(filepath.Join(s.cwd, s.dir))
	check(t, err)
	s.other, err = lab.Open(filepath.Join(s.cwd, s.otherDir))
	check(t, err)
	bystander := useVolume(t, s.other, "node-1", "ext4", filepath.Join(s.other.Node("node-1").Scratch, "bystander"))

	t.Run("exec", s.testExec)
	t.Run("refusals", s.testRefusals)
	t.Run("controllers have no privilege", s.testControllers)
	t.Run("the agent keeps errno", s.testAgent)
	t.Run("an extra driver with another key", s.testExtraDriver)
	t.Run("faults that pass", s.testPassingFaults)
	t.Run("kill is a power loss", s.testPowerLoss)
	t.Run("a lab.json of the first release", s.testOldManifest)
	t.Run("down after faults", s.testDown)

	check(t, bystander.write(t.Context(), "unharmed"))
	s.run(t, "down", "--dir", s.otherDir)
	expectNoTraces(t, s.cwd)
}

func (s *twoLabs) fault(t *testing.T, kind, target string) {
	t.Helper()
	s.run(t, "fault", "--dir", s.dir, kind, target)
}

func (s *twoLabs) testExec(t *testing.T) {
	for _, c := range []struct {
		dir, script, want string
		status            int
	}{
		{s.dir, "ceph fsid", s.lab.FSID, 0},
		{s.otherDir, "ceph fsid", s.other.FSID, 0},
		{s.otherDir, "ceph mon dump 2>/dev/null | tail -1", "0: v2:[fd00::1]:3300/0 mon.a", 0},
		{s.dir, "rados lspools | grep ^rbd | xargs", "rbd rbd-a rbd-b", 0},
		{s.dir, "rbd ls", "", 0},
		{s.dir, "palisade --help >/dev/null && pwd", s.cwd, 0},
		{s.dir, "ip route show default; ip -6 route show default; ip -o link | wc -l", "2", 0},
		{s.dir, "exit 7", "", 7},
		{s.dir, "kill -9 $$", "", 137},
	} {
		// On a busy machine Ceph's tools may log a harmless line to standard error, so that is not compared.
		cmd := s.command("exec", "--dir", c.dir, "--", "sh", "-c", c.script)
		cmd.Stderr = t.Output()
		output, _ := cmd.Output()
		if status := cmd.ProcessState.ExitCode(); strings.TrimSpace(string(output)) != c.want || status != c.status {
			t.Errorf("%s: exit status %d and %q, want %d and %q", c.script, status, output, c.status, c.want)
		}
	}
	if output := s.run(t, "exec", "--dir", s.dir, "--node=node-2", "--", "ip", "-brief", "address"); !strings.Contains(output, "10.0.0.102/") {
		t.Errorf("node-2 has the addresses %q", output)
	}
}

func (s *twoLabs) testRefusals(t *testing.T) {
	for args, want := range map[string]string{
		"up":                        "already up",
		"fault melt node-1":         "use freeze, thaw, cut, heal, kill or restart",
		"fault cut node-2":          "this lab has node-1, controller, mon, osd-0, osd-1",
		"fault cut mon":             "shares its address",
		"exec --node=node-9 -- pwd": "this lab has node-1",
	} {
		argv := slices.Insert(strings.Fields(args), 1, "--dir", s.otherDir)
		if output, status := s.try(argv...); status != 1 || !strings.Contains(output, want) {
			t.Errorf("%s: exit status %d and %q, want 1 and %q", args, status, output, want)
		}
	}
}

func (s *twoLabs) pid(name string) proc.Process {
	return proc.Load(filepath.Join(s.lab.Dir(), "run", "pids", name))
}

func (s *twoLabs) testControllers(t *testing.T) {
	for _, name := range []string{"controller", "controller-2"} {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.pid(name).PID))
		check(t, err)
		env, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", s.pid(name).PID))
		check(t, err)
		for _, want := range []string{"Uid:\t65534\t65534", "CapEff:\t0000000000000000", "\x00PATH=\x00"} {
			if !strings.Contains(string(status)+"\x00"+string(env), want) {
				t.Errorf("%s lacks %q", name, want)
			}
		}
	}
}

func (s *twoLabs) testAgent(t *testing.T) {
	ctx, node := t.Context(), s.lab.Node("node-1")
	path := filepath.Join(node.Scratch, "note")
	if _, err := node.Stat(ctx, path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("stat of a missing file: %v", err)
	}
	if err := node.WriteFile(ctx, "/dev/full", []byte("x")); !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("write to /dev/full: %v", err)
	}
	check(t, node.WriteFile(ctx, path, []byte("text")))
	if text, err := node.ReadFile(ctx, path); err != nil || string(text) != "text" {
		t.Errorf("read back %q, %v", text, err)
	}
	exit := new(agent.ExitError)
	if _, err := node.Run(ctx, "sh", "-c", "echo why >&2; exit 3"); !errors.As(err, &exit) || exit.Code != 3 || exit.Stderr != "why\n" {
		t.Errorf("a failing command: %v", err)
	}
}

func (s *twoLabs) testExtraDriver(t *testing.T) {
	ctx := t.Context()
	key, err := s.lab.NewKey(ctx, "extra", lab.MonCaps, lab.OSDCaps("rbd"))
	check(t, err)
	check(t, s.lab.StartDriver(ctx, lab.Driver{Name: "extra", Key: key}))
	check(t, s.lab.AwaitReady(ctx, "extra"))
	if sessions := s.run(t, "exec", "--dir", s.dir, "ceph", "tell", "mon.a", "sessions"); !strings.Contains(sessions, "client.extra") {
		t.Errorf("the monitor has no session of client.extra:\n%s", sessions)
	}
	check(t, s.lab.StopDriver(ctx, "extra"))
	if alive, err := s.lab.DriverAlive(ctx, "extra"); alive || err != nil {
		t.Errorf("after StopDriver: alive is %v, %v", alive, err)
	}
}

func (s *twoLabs) testPassingFaults(t *testing.T) {
	v := useVolume(t, s.lab, "node-1", "ext4", filepath.Join(s.cwd, "outside", "passing"))
	for _, c := range [][3]string{{"freeze", "thaw", "node-1"}, {"cut", "heal", "node-1"}, {"freeze", "thaw", "osd-0"}, {"kill", "restart", "osd-0"}} {
		s.fault(t, c[0], c[2])
		result := v.hangingWrite(t, c[0])
		s.fault(t, c[1], c[2])
		check(t, <-result)
	}
	for _, target := range []string{"node-1", "controller", "mon"} {
		before := s.pid(target)
		s.fault(t, "restart", target)
		if before.Alive() || !s.pid(target).Alive() {
			t.Errorf("%s was not replaced", target)
		}
	}
	check(t, v.write(t.Context(), "the mapper outlived its plugin"))

	// With the plugin already dead, and Ceph out of reach.
	s.fault(t, "cut", "node-1")
	check(t, s.lab.StopDriver(t.Context(), "node-1"))
	s.fault(t, "restart", "node-1")
	s.fault(t, "heal", "node-1")
	check(t, s.lab.AwaitReady(t.Context(), "node-1"))
}

func (s *twoLabs) testPowerLoss(t *testing.T) {
	mounts, home := filepath.Join(s.cwd, "outside", "power"), filepath.Join(s.lab.Dir(), "run", "node-2")
	v := useVolume(t, s.lab, "node-2", "", mounts)
	check(t, v.write(t.Context(), "acknowledged"))
	firstBoot, err := os.ReadFile(filepath.Join(home, "boot_id"))
	check(t, err)

	s.fault(t, "cut", "node-2")
	result := v.hangingWrite(t, "in flight")
	s.fault(t, "kill", "node-2")
	if err := <-result; err == nil {
		t.Error("a write succeeded on a dead node")
	}
	expectNoTraces(t, mounts)
	expectNoTraces(t, home)
	s.fault(t, "heal", "node-2")
	s.fault(t, "restart", "node-2")

	if boot, _ := os.ReadFile(filepath.Join(home, "boot_id")); string(boot) == string(firstBoot) {
		t.Error("the boot id did not change")
	}
	text := s.run(t, "exec", "--dir", s.dir, "sh", "-c", `rbd export --no-progress "$0" - 2>/dev/null | head -c 12`, v.image)
	if text != "acknowledged" {
		t.Errorf("the image begins with %q", text)
	}
	useVolume(t, s.lab, "node-2", "", filepath.Join(s.cwd, "outside", "rebooted"))
}

func (s *twoLabs) testOldManifest(t *testing.T) {
	const released = `{
		"Options": {"Dir": "lab", "Nodes": 1, "Controllers": 1, "OSDs": 2, "Mounter": "fuse",
			"Guests": false, "IPv6Only": true, "Msgr2Only": true},
		"FSID": %q, "Image": {"Kernel": "", "Initramfs": "", "KVM": false}
	}`
	path := filepath.Join(s.other.Dir(), "run", "lab.json")
	check(t, os.WriteFile(path, fmt.Appendf(nil, released, s.other.FSID), 0o644))
	s.run(t, "fault", "--dir", s.otherDir, "restart", "mon")
	old, err := lab.Open(s.other.Dir())
	check(t, err)
	if monitors := old.Monitors(); !slices.Equal(monitors, []string{"[fd00::1]:3300"}) {
		t.Errorf("its monitors are %v", monitors)
	}
}

func (s *twoLabs) testDown(t *testing.T) {
	outside := filepath.Join(s.cwd, "outside")
	frozen := useVolume(t, s.lab, "node-1", "xfs", filepath.Join(outside, "frozen"))
	cut := useVolume(t, s.lab, "node-2", "ext4", filepath.Join(outside, "cut"))
	orphan := useVolume(t, s.lab, "node-3", "ext4", filepath.Join(outside, "orphan"))
	check(t, s.lab.Node("node-3").Kill(t.Context(), orphan.mapper))
	s.fault(t, "freeze", "node-1")
	s.fault(t, "cut", "node-2")
	frozen.hangingWrite(t, "frozen")
	cut.hangingWrite(t, "cut")
	s.fault(t, "kill", "controller-2")
	s.fault(t, "freeze", "mon")
	s.run(t, "exec", "--dir", s.dir, "sh", "-c", `cd "$0" && setsid -f sleep 600 >/dev/null 2>&1`, filepath.Join(outside, "cut"))
	if len(traces(outside)) == 0 || len(traces(s.lab.Dir())) == 0 {
		t.Fatal("the search for traces finds nothing even while the lab is up")
	}

	s.run(t, "down", "--dir", s.dir)
	expectNoTraces(t, outside)
	expectNoTraces(t, s.lab.Dir())
	if left, _ := os.ReadDir(s.lab.Dir()); len(left) != 1 || left[0].Name() != "logs" {
		t.Errorf("the folder holds %v, want only logs", left)
	}
	s.run(t, "down", "--dir", s.dir)
}
