package main

import (
	"bufio"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/volume"
)

// changeFlags are those of the commands that change something.
type changeFlags struct {
	operatorFlags
	dryRun, yes bool
}

func (f *changeFlags) register(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "show the plan, and change nothing")
	cmd.Flags().BoolVarP(&f.yes, "yes", "y", false, "do not ask for confirmation")
	f.operatorFlags.register(cmd)
}

// change runs a command that makes a plan from the driver's state.
func (f *changeFlags) change(cmd *cobra.Command, makePlan func(*admin.Admin) (*admin.Plan, error)) error {
	a, err := f.connect(cmd)
	if err != nil {
		return err
	}
	defer a.Ceph.Close()
	plan, err := makePlan(a)
	if err == nil {
		err = f.carryOut(cmd, a, plan)
	}
	return volume.WithPlainNodeNames(err, a.Instance)
}

// carryOut shows a plan, asks for confirmation, and applies it.
func (f *changeFlags) carryOut(cmd *cobra.Command, a *admin.Admin, plan *admin.Plan) error {
	words := cmd.OutOrStdout()
	// Keep standard output clean where it carries JSON or YAML.
	if f.output == "json" || plan.PersistentVolume != nil || plan.Values != nil {
		words = cmd.ErrOrStderr()
	}
	say := func(text string) { _, _ = io.WriteString(words, volume.PlainNodeNames(text, a.Instance)) }
	say(plan.Preview())
	if f.dryRun {
		say("This is a dry run: nothing was changed.\n")
		return f.printResult(cmd, plan)
	}
	if len(plan.Steps) > 0 && !f.yes {
		if err := confirm(cmd); err != nil {
			return err
		}
	}
	err := a.Apply(cmd.Context(), plan)
	say(plan.Outcome())
	if err != nil {
		plan.PersistentVolume, plan.Values = nil, nil
	}
	return errors.Join(err, f.printResult(cmd, plan))
}

func (f *changeFlags) printResult(cmd *cobra.Command, plan *admin.Plan) (err error) {
	var document []byte
	switch {
	case f.output == "json":
		return printJSON(cmd, plan)
	case plan.PersistentVolume != nil:
		document, err = yaml.Marshal(plan.PersistentVolume)
	case plan.Values != nil:
		document, err = yaml.Marshal(plan.Values)
	}
	if err == nil {
		_, err = cmd.OutOrStdout().Write(document)
	}
	return err
}

func confirm(cmd *cobra.Command) error {
	cmd.PrintErr("Go ahead? [y/N] ")
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // a failed read counts as no
		answers <- line
	}()
	var answer string
	select {
	case answer = <-answers:
	case <-cmd.Context().Done():
	}
	switch strings.ToLower(strings.TrimSpace(answer)) {
	case "y", "yes":
		return nil
	}
	if answer == "" {
		cmd.PrintErrln()
	}
	return volume.ErrRefused.Errorf("not confirmed, so nothing was changed: answer y, or give --yes")
}
