package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Check is one part of an examination.
type Check struct {
	Name string
	// Run reports what it finds to the doctor. An error says that it could not look.
	Run func(context.Context, *Doctor) error
	// Vital checks share the short time that Ceph has to answer, and an error of theirs ends the examination.
	Vital bool
}

// checks run in this order. None changes anything in Ceph.
var checks = []Check{
	{Name: "monitors", Run: checkMonitors, Vital: true},
	{Name: "state", Run: checkState, Vital: true},
	{Name: "monitors", Run: checkOtherMonitors},
	{Name: "caps", Run: checkCaps},
	{Name: "keys", Run: checkKeyTypes},
	{Name: "pools", Run: checkPools},
	{Name: "nodes", Run: checkNodes},
	{Name: "state", Run: checkOtherState},
	{Name: "mapper", Run: checkMapper},
	{Name: "tools", Run: checkTools},
	{Name: "fences", Run: checkFences},
	{Name: "records", Run: checkRecords},
	{Name: "classes", Run: checkClasses},
	{Name: "ceph-csi", Run: checkCephCSI},
}

// ErrUnwell reports that the doctor found something that must be mended.
var ErrUnwell = errors.New("the installation has problems")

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
	// ThisNode checks the machine that the command runs on as a node.
	ThisNode bool
}

// Doctor is one examination and its findings.
type Doctor struct {
	*Admin   `json:"-"`
	Scope    `json:"-"`
	Findings []Finding `json:"findings"`

	check string
	// What earlier checks saw.
	hasState  bool
	seenNodes Nodes
	listed    []state.Row[state.Listed]
	entries   []entry
	// unreachable are the clusters whose failure has been reported.
	unreachable []string
	accounts    []checkedAccount
}

// allVolumes reads the volumes once, as each reading waits anew for a pool that is down.
func (d *Doctor) allVolumes(ctx context.Context) (_ []entry, err error) {
	if d.entries != nil || !d.hasState {
		return d.entries, nil
	}
	// Listed first, so that a volume made meanwhile is not missed among the records.
	if d.listed, err = list(ctx, d.Admin, state.Volumes); err != nil {
		return nil, err
	}
	d.entries, err = d.volumes(ctx)
	return d.entries, err
}

// Report adds a finding of the check that is running. Fix may be empty.
func (d *Doctor) Report(level Level, message, fix string) {
	d.Findings = append(d.Findings, Finding{Check: d.check, Level: level, Message: message, Fix: fix})
}

// allWell reports that the running check passed, unless it has found something.
func (d *Doctor) allWell(message string) {
	if !slices.ContainsFunc(d.Findings, func(f Finding) bool { return f.Check == d.check }) {
		d.Report(OK, message, "")
	}
}

// Examine runs every check. The findings are of use even beside an error.
func (a *Admin) Examine(ctx context.Context, scope Scope) (*Doctor, error) {
	reach, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	d := &Doctor{Admin: a, Scope: scope}
	for _, check := range checks {
		d.check = check.Name
		within := ctx
		if check.Vital {
			within = reach
		}
		err := check.Run(within, d)
		if err != nil {
			d.Report(Failure, err.Error(), "")
		}
		if err != nil && check.Vital || errors.Is(err, volume.ErrUnavailable) {
			return d, err
		}
	}
	if failures := len(slices.DeleteFunc(slices.Clone(d.Findings), func(f Finding) bool { return f.Level != Failure })); failures > 0 {
		return d, fmt.Errorf("%w: %s", ErrUnwell, count(failures, "failure"))
	}
	return d, nil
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
