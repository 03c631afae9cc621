package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/volume"
)

// isolate leaves a command no Ceph and no Kubernetes to find, whatever this machine has.
func isolate(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "absent")
	t.Setenv("CEPH_CONF", absent)
	t.Setenv("KUBECONFIG", absent)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	for _, name := range []string{
		"CLUSTER_FILE", "CREDENTIALS_DIR", "CLUSTER_ID", "STATE_POOL", "DRIVER_NAME", "SHARED_FILESYSTEM",
	} {
		t.Setenv("PALISADE_"+name, "")
	}
}

func runCommand(ctx context.Context, root *cobra.Command, arguments ...string) error {
	root.SetContext(ctx)
	root.SetArgs(arguments)
	root.SetOut(io.Discard)
	root.SetErr(io.Discard)
	return execute(root)
}

func TestBadCommandLines(t *testing.T) {
	isolate(t)
	for _, test := range []struct {
		line   string
		code   int
		phrase string
	}{
		{"nonsense", 2, `See "palisade --help"`},
		{"status --nonsense", 2, `See "palisade status --help"`},
		{"status extra", 2, "extra"},
		{"who", 2, "1 arg"},
		{"adopt a b", 2, "1 arg"},
		{"status", 2, "absent"},
		{"status -o yaml", 2, "table and json"},
		{"status --timeout 0s", 2, "must be positive"},
		{"status --driver-name Upper", 2, "lower-case"},
		{"status --id me --cluster-file absent", 2, "give either"},
		{"status --cluster-file absent", 2, "--credentials-dir is required"},
		{"status --credentials-dir absent", 2, "--cluster-file is required"},
		{"status --cluster-file absent --credentials-dir absent --state-pool a/b", 2, "--state-pool"},
		{"release db --node=", 2, "--node is empty"},
		{"release db --client=", 2, "--client"},
		{"release db --client 10.0.0.7:0/0", 2, "--client"},
		{"release db --node a --client 10.0.0.7:0/7", 2, "client node"},
		{"move-state", 2, "--from"},
		{"move-state --from rbd ", 2, "VOLUME is empty"},
		{"undelete db --access-mode RWO", 2, "--access-mode"},
		{"undelete db --storage-class A_B", 2, "--storage-class"},
		{"undelete db --image a/b", 2, "--image"},
		{"setup --key-type des", 2, "aes and aes256k"},
		{"setup --pool a,a", 2, "twice"},
		{"setup --pool=", 2, "--pool is required"},
		{"setup --user a'b", 2, "--user"},
		{"setup --node-user a'b", 2, "--node-user"},
		{"setup --node-user=", 2, "--node-user is empty"},
		{"doctor --node-user a'b", 2, "--node-user"},
		{"setup --filesystem a,b", 2, "--filesystem"},
		{"setup --filesystem=", 2, "--filesystem is empty"},
		{"doctor --filesystem a'b", 2, "--filesystem"},
		{"doctor --pool a/b", 2, "--pool"},
		{"doctor --user client.", 2, "--user"},
		{"controller", 1, "--cluster-file is required"},
		{"controller --takeover-after 1ms", 1, "--takeover-after"},
		{"controller --failover-after 1ms", 1, "--failover-after"},
		{"controller --max-snapshots 0", 1, "--max-snapshots"},
		{"controller --max-clone-depth 99", 1, "--max-clone-depth"},
		{"controller --driver-name a_b", 1, "--driver-name"},
		{"controller --log-level loud", 1, "--log-level"},
		{"controller --log-format xml", 1, "--log-format"},
		{"controller --instance a@b", 2, "--instance"},
	} {
		err := runCommand(t.Context(), rootCommand(), strings.Split(test.line, " ")...)
		if err == nil || exitCode(err) != test.code || !strings.Contains(err.Error(), test.phrase) {
			t.Errorf("palisade %s: got %v with code %d, want %q and %d", test.line, err, exitCode(err), test.phrase, test.code)
		}
	}
}

func TestExitCodes(t *testing.T) {
	for want, errs := range map[int][]error{
		1: {errors.New("plain"), volume.ErrConflict},
		2: {volume.ErrInvalid.Errorf("hides %w", volume.ErrNotFound)},
		3: {volume.ErrNotFound},
		4: {volume.ErrRefused, volume.ErrExists, volume.ErrBusy},
		5: {volume.ErrUnavailable},
		6: {volume.ErrDenied, volume.ErrUnauthenticated},
		7: {admin.ErrUnhealthy},
	} {
		for _, err := range errs {
			if got := exitCode(fmt.Errorf("wrapped: %w", err)); got != want {
				t.Errorf("%v gives %d, want %d", err, got, want)
			}
		}
	}
}

func TestAnInterruptIsNotBlamedOnCeph(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	root := &cobra.Command{Use: "test", RunE: func(*cobra.Command, []string) error {
		interrupt()
		return volume.ErrUnavailable
	}}
	if err := runCommand(ctx, root, "argument"); err == nil || exitCode(err) != 1 {
		t.Errorf("got %v", err)
	}
}

func commandWithInput(t *testing.T, input string) (cmd *cobra.Command, stdout, stderr *strings.Builder) {
	cmd, stdout, stderr = &cobra.Command{}, &strings.Builder{}, &strings.Builder{}
	cmd.SetContext(t.Context())
	cmd.SetIn(strings.NewReader(input))
	cmd.SetOut(stdout)
	cmd.SetErr(stderr)
	return cmd, stdout, stderr
}

func TestOnlyYesConfirms(t *testing.T) {
	for input, want := range map[string]error{
		"y\n": nil, "YES": nil,
		"": volume.ErrRefused, "\n": volume.ErrRefused, "n\ny\n": volume.ErrRefused, "yep\n": volume.ErrRefused,
	} {
		cmd, _, _ := commandWithInput(t, input)
		if err := confirm(cmd); !errors.Is(err, want) {
			t.Errorf("%q gives %v, want %v", input, err, want)
		}
	}
}

// The nil Admin would panic if a step were taken.
func TestNoStepIsTakenInADryRunOrUnconfirmed(t *testing.T) {
	plan := &admin.Plan{Steps: []*admin.Step{{Description: "fence it"}}}
	cmd, stdout, _ := commandWithInput(t, "n\n")
	if err := (&changeFlags{}).carryOut(cmd, &admin.Admin{}, plan); !errors.Is(err, volume.ErrRefused) {
		t.Errorf("got %v", err)
	}
	err := (&changeFlags{dryRun: true, yes: true}).carryOut(cmd, &admin.Admin{}, plan)
	if err != nil || !strings.HasSuffix(stdout.String(), "fence it\nThis is a dry run: nothing was changed.\n") {
		t.Errorf("got %v and %q", err, stdout)
	}
}

func TestStandardOutputHoldsOnlyTheDocument(t *testing.T) {
	for _, test := range []struct {
		output, start string
		plan          admin.Plan
	}{
		{"json", "{\n", admin.Plan{}},
		{"table", "ceph:\n", admin.Plan{Values: &admin.Values{}}},
		{"table", "metadata:", admin.Plan{PersistentVolume: &corev1.PersistentVolume{}}},
	} {
		cmd, stdout, stderr := commandWithInput(t, "")
		flags := changeFlags{operatorFlags: operatorFlags{output: test.output}}
		err := flags.carryOut(cmd, &admin.Admin{Timeout: time.Minute}, &test.plan)
		if err != nil || !strings.HasPrefix(stdout.String(), test.start) || stderr.String() != "There is nothing to do.\n" {
			t.Errorf("got %v, %q and %q", err, stdout, stderr)
		}
	}
}
