package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/kube/selftest"
)

func selfTestCommand() *cobra.Command {
	var config selftest.Config
	cmd := &cobra.Command{
		Use:    selftest.Command,
		Short:  `Write to a new claim on one node, read it on another, and delete it; "helm test" runs this`,
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			config.Client, err = kube.InCluster()
			if err != nil {
				return err
			}
			config.Out = cmd.OutOrStdout()
			return selftest.Run(cmd.Context(), config)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Namespace, "namespace", "", "namespace of the driver and of this pod")
	flags.StringVar(&config.Pod, "pod", "", "name of this pod")
	flags.StringVar(&config.StorageClass, "storage-class", "", "class of the claim")
	flags.DurationVar(&config.Timeout, "timeout", 210*time.Second, "how long the test may take, without its cleanup")
	for _, name := range []string{"namespace", "pod", "storage-class"} {
		_ = cmd.MarkFlagRequired(name)
	}
	cmd.AddCommand(
		selfTestStep(selftest.WriteStep, "Write the test's file", selftest.Write),
		selfTestStep(selftest.ReadStep, "Check the test's file", selftest.Read))
	return cmd
}

func selfTestStep(name, short string, step func(dir, seed string) error) *cobra.Command {
	return &cobra.Command{
		Use:   name + " DIR SEED",
		Short: short,
		Args:  cobra.ExactArgs(2),
		RunE:  func(_ *cobra.Command, args []string) error { return step(args[0], args[1]) },
	}
}
