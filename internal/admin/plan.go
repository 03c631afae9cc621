package admin

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// Plan is what a command would change. Making one changes nothing, so --dry-run only leaves out Apply.
type Plan struct {
	Steps []*Step `json:"steps"`
	// Warnings are to be read before the steps are taken, and Notes after.
	Warnings []string `json:"warnings,omitempty"`
	Notes    []string `json:"notes,omitempty"`

	// PersistentVolume is undelete's result, and Values is setup's.
	PersistentVolume *corev1.PersistentVolume `json:"persistentVolume,omitempty"`
	Values           *Values                  `json:"values,omitempty"`

	// incomplete says what the plan had to leave out. Apply returns it even if every step succeeds.
	incomplete error
}

// Step is one change. It can be repeated, so running a command again finishes what was interrupted.
type Step struct {
	// Action names the kind of step for programs.
	Action      string         `json:"action"`
	Volume      string         `json:"volume,omitempty"`
	Node        string         `json:"node,omitempty"`
	Client      entity.Address `json:"client,omitempty"`
	Description string         `json:"description"`
	Done        bool           `json:"done"`
	Error       string         `json:"error,omitempty"`

	run func(*ceph.Session) error
}

func newPlan() *Plan { return &Plan{Steps: []*Step{}} }

func (p *Plan) add(step Step, run func(*ceph.Session) error) {
	step.run = run
	p.Steps = append(p.Steps, &step)
}

// Apply takes the steps. Consecutive steps of one action run together, because a monitor commits many blocklist
// entries as fast as one. If any of them fails, the later steps are not taken.
func (a *Admin) Apply(ctx context.Context, plan *Plan) error {
	for rest := plan.Steps; len(rest) > 0; {
		size := 1
		for size < len(rest) && rest[size].Action == rest[0].Action {
			size++
		}
		if err := runTogether(ctx, a, rest[:size]); err != nil {
			return errors.Join(err, plan.incomplete)
		}
		rest = rest[size:]
	}
	return plan.incomplete
}

// runTogether runs each step to its end, even if another fails.
func runTogether(ctx context.Context, a *Admin, steps []*Step) error {
	errs := make([]error, len(steps))
	var group errgroup.Group
	group.SetLimit(maxAtOnce)
	for i, step := range steps {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, a.Timeout)
			defer cancel()
			errs[i] = ceph.Do(ctx, a.Ceph, nil, step.run)
			step.Done = errs[i] == nil
			if !step.Done {
				step.Error = errs[i].Error()
			}
			return nil
		})
	}
	_ = group.Wait() // the errors are in errs
	return errors.Join(errs...)
}

// Preview says what the plan would do.
func (p *Plan) Preview() string {
	var out page
	var steps []string
	for _, step := range p.Steps {
		steps = append(steps, step.Description)
	}
	out.list("Plan:", steps)
	if len(steps) == 0 {
		out.line("There is nothing to do.")
	}
	out.list("Warnings:", p.Warnings)
	return out.String()
}

// Outcome says what became of the steps.
func (p *Plan) Outcome() string {
	var out page
	var undone []string
	for _, step := range p.Steps {
		if !step.Done {
			undone = append(undone, step.Description)
		}
	}
	if len(undone) > 0 {
		out.list("Not done, or not confirmed; run the command again to finish:", undone)
		return out.String()
	}
	if len(p.Steps) > 0 {
		out.line("Done.")
	}
	for _, note := range p.Notes {
		out.line(note)
	}
	return out.String()
}
