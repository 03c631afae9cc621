package admin

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// Plan is what a command would change. Making one changes nothing, which is all that --dry-run is.
type Plan struct {
	Steps []*Step `json:"steps"`
	// Warnings are to be read before the steps are taken, and Notes after.
	Warnings []string `json:"warnings,omitempty"`
	Notes    []string `json:"notes,omitempty"`

	// PersistentVolume is undelete's result, and Values is setup's.
	PersistentVolume *corev1.PersistentVolume `json:"persistentVolume,omitempty"`
	Values           *Values                  `json:"values,omitempty"`

	// incomplete is why the steps, even if all succeed, are not all that was asked.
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

// Apply takes the steps. Neighbours of one action run together, as a monitor
// commits many blocklist entries as fast as one. A failure stops those that follow them.
func (a *Admin) Apply(ctx context.Context, plan *Plan) error {
	errs := make([]error, len(plan.Steps))
	for i := 0; i < len(plan.Steps) && errors.Join(errs...) == nil; {
		var group errgroup.Group
		group.SetLimit(maxAtOnce)
		for action := plan.Steps[i].Action; i < len(plan.Steps) && plan.Steps[i].Action == action; i++ {
			step, failure := plan.Steps[i], &errs[i]
			group.Go(func() error {
				_, *failure = ask(ctx, a, func(s *ceph.Session) (struct{}, error) { return struct{}{}, step.run(s) })
				if step.Done = *failure == nil; !step.Done {
					step.Error = (*failure).Error()
				}
				return nil
			})
		}
		_ = group.Wait()
	}
	return errors.Join(errors.Join(errs...), plan.incomplete)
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
