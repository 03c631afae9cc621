package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// check is one part of an examination.
type check struct {
	name string
	// run reports what it finds to the doctor. An error means that it could not look.
	run func(context.Context, *Doctor) error
	// Vital checks share reachTimeout, and an error in one ends the examination.
	vital bool
	// needsState skips the check where the driver's state was not found, as before an installation.
	needsState bool
}

// checks run in this order. None changes anything in Ceph.
var checks = []check{
	{name: "monitors", run: checkMonitors, vital: true},
	{name: "state", run: checkState, vital: true},
	{name: "monitors", run: checkOtherMonitors},
	{name: "caps", run: checkCaps},
	{name: "caps", run: checkNodeKey},
	{name: "cephfs", run: checkFilesystems},
	{name: "keys", run: checkKeyTypes},
	{name: "pools", run: checkPools},
	{name: "lab-ceph", run: checkBundledCeph},
	{name: "room", run: checkRoom, needsState: true},
	{name: "nodes", run: checkNodes, needsState: true},
	{name: "state", run: checkOtherState, needsState: true},
	{name: "mapper", run: checkMapper},
	{name: "tools", run: checkTools},
	{name: "fences", run: checkFences, needsState: true},
	{name: "records", run: checkRecords, needsState: true},
	{name: "classes", run: checkClasses},
	{name: "ceph-csi", run: checkCephCSI},
}

// ErrUnhealthy reports that the doctor found something that must be mended.
var ErrUnhealthy = errors.New("the installation has problems")

// Level says how bad a finding is.
type Level string

// Only a failure makes the doctor fail.
const (
	OK      Level = "ok"
	Warning Level = "warning"
	Failure Level = "failure"
)

// Finding is one thing that a check saw.
type Finding struct {
	Check   string `json:"check"`
	Level   Level  `json:"level"`
	Message string `json:"message"`
	// Fix is a command or an instruction.
	Fix string `json:"fix,omitempty"`
}

// Scope widens an examination.
type Scope struct {
	// Pools are checked beside the state pool and those that hold volumes.
	Pools []string
	// Users are the Ceph users whose caps are checked, beside the one that is logged in.
	Users []string
	// NodeUsers are checked as the nodes', beside those whose names end in "-node".
	NodeUsers []string
	// Filesystem is checked beside those of the volumes and classes.
	Filesystem string
	// ThisNode checks the machine that the command runs on as a node.
	ThisNode bool
}

// Doctor is one examination and its findings.
type Doctor struct {
	*Admin   `json:"-"`
	Scope    `json:"-"`
	Findings []Finding `json:"findings"`

	// check is the name of the check that is running.
	check string
	// What earlier checks saw.
	hasState  bool
	seenNodes Nodes
	listed    []state.Row[state.Listed]
	entries   []entry
	// unreachable are the clusters whose failure has been reported.
	unreachable  []string
	accounts     []checkedAccount
	filesystems  []filesystem
	inKubernetes *inventory
}

// allVolumes reads the volumes only once, because each reading would wait again for a pool that is down.
func (d *Doctor) allVolumes(ctx context.Context) (_ []entry, err error) {
	if d.entries != nil || !d.hasState {
		return d.entries, nil
	}
	// Read the listing before the records, or a volume created in between would seem to have lost its record.
	d.listed, err = list(ctx, d.Admin, state.Volumes)
	if err != nil {
		return nil, err
	}
	d.entries, err = d.volumes(ctx)
	return d.entries, err
}

// report adds a finding of the check that is running. Fix may be empty.
func (d *Doctor) report(level Level, message, fix string) { d.add(finding(level, message, fix)) }

func (d *Doctor) add(findings ...Finding) {
	for _, f := range findings {
		f.Check = d.check
		d.Findings = append(d.Findings, f)
	}
}

func finding(level Level, message, fix string) Finding {
	return Finding{Level: level, Message: message, Fix: fix}
}

// allWell reports that the running check passed, unless it has found something.
func (d *Doctor) allWell(message string) {
	if !slices.ContainsFunc(d.Findings, func(f Finding) bool { return f.Check == d.check }) {
		d.report(OK, message, "")
	}
}

// Examine runs every check. It returns the findings so far even with an error.
func (a *Admin) Examine(ctx context.Context, scope Scope) (*Doctor, error) {
	scope.Users = slices.Concat(scope.Users, scope.NodeUsers)
	d := &Doctor{Admin: a, Scope: scope}
	return d, d.run(ctx, checks)
}

func (d *Doctor) run(ctx context.Context, checks []check) error {
	reach, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	for _, check := range checks {
		if check.needsState && !d.hasState {
			continue
		}
		d.check = check.name
		within := ctx
		if check.vital {
			within = reach
		}
		err := check.run(within, d)
		if err != nil {
			d.report(Failure, err.Error(), "")
		}
		if err != nil && check.vital || errors.Is(err, volume.ErrUnavailable) {
			return err
		}
	}
	failures := filter(d.Findings, func(f Finding) bool { return f.Level == Failure })
	if len(failures) > 0 {
		return fmt.Errorf("%w: %s", ErrUnhealthy, count(len(failures), "failure"))
	}
	return nil
}

func (d *Doctor) String() string {
	var out page
	for _, f := range d.Findings {
		out.line(fmt.Sprintf("%-8s %-9s %s", f.Level, f.Check, f.Message))
		if f.Fix != "" {
			out.line(fmt.Sprintf("%-8s %-9s %s", "", "  fix:", f.Fix))
		}
	}
	return out.String()
}
