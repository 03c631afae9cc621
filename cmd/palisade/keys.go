package main

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/volume"
)

func keysCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "keys",
		Short:   "Rotate or export the keys of encrypted volumes",
		GroupID: operatorGroup,
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return volume.ErrInvalid.Errorf(`say "palisade keys rotate" or "palisade keys export"`)
		},
	}
	cmd.AddGroup(&cobra.Group{ID: operatorGroup, Title: "Commands:"})
	cmd.AddCommand(rotateKeysCommand(), exportKeyCommand())
	return cmd
}

func registerKeySource(cmd *cobra.Command, source *admin.KeySource) {
	flags := cmd.Flags()
	flags.StringVar(&source.Secret, "secret", "", "Secret with the passphrase or Vault's token, as [NAMESPACE/]NAME")
	flags.StringVar(&source.SecretDir, "secret-dir", "", "folder with a file for each of such a Secret's entries")
	cmd.MarkFlagsMutuallyExclusive("secret", "secret-dir")
}

func rotateKeysCommand() *cobra.Command {
	var f changeFlags
	var source admin.KeySource
	var rotation admin.Rotation
	cmd := &cobra.Command{
		Use:   "rotate [VOLUME...]",
		Short: "Wrap the keys of volumes and their snapshots with a new passphrase or Vault key",
		Long: `Wrap the keys of volumes and their snapshots with a new passphrase or Vault key. They may be in
use, and their data is not touched. If it is interrupted, run it again.

For a new passphrase, put it into the Secret as encryptionPassphrase, and the old one as
previousEncryptionPassphrase. Nodes take either, so pods go on starting meanwhile.

` + volumeHelp,
		Example: `  palisade keys rotate --secret palisade-system/passphrase
  palisade keys rotate --from-kms vault
  palisade keys rotate default/data-db-0 --secret palisade-system/passphrase --to-kms vault`,
		ValidArgsFunction: f.completion(completeVolumes(false)),
		RunE: func(cmd *cobra.Command, args []string) error {
			rotation.Volumes, source.KMSFile = args, f.kmsFile
			return f.change(cmd, func(a *admin.Admin) (*admin.Plan, error) {
				return a.RotateKeys(cmd.Context(), rotation, source)
			})
		},
	}
	registerKeySource(cmd, &source)
	cmd.Flags().StringVar(&rotation.FromKMS, "from-kms", volume.DefaultKMS,
		"encryptionKMSID that has wrapped the keys; default is a Secret's passphrase")
	cmd.Flags().StringVar(&rotation.ToKMS, "to-kms", "", "encryptionKMSID that is to wrap them, if it is another")
	f.register(cmd)
	return cmd
}

func exportKeyCommand() *cobra.Command {
	var f operatorFlags
	var source admin.KeySource
	cmd := &cobra.Command{
		Use:   "export VOLUME",
		Short: "Print the key with which cryptsetup opens a volume's image",
		Long: `Print the key with which cryptsetup opens a volume's image, or any of its snapshots. It has no
line end, so it can be used as a key file. No rotation changes it.

` + volumeHelp,
		Example: `  palisade keys export default/data-db-0 --secret palisade-system/passphrase >key
  rbd export rbd/pvc-1234 image && cryptsetup open --key-file key image data`,
		Args: cobra.ExactArgs(1), ValidArgsFunction: f.completion(completeVolumes(false)),
		RunE: func(cmd *cobra.Command, args []string) error {
			a, err := f.connect(cmd)
			if err != nil {
				return err
			}
			source.KMSFile = f.kmsFile
			exported, err := a.ExportKey(cmd.Context(), args[0], source)
			switch {
			case err != nil:
				return err
			case f.output == "json":
				return printJSON(cmd, exported)
			}
			cmd.PrintErrf("The LUKS2 key of image %s:\n", exported.Names)
			_, err = io.WriteString(cmd.OutOrStdout(), string(exported.Key))
			return err
		},
	}
	registerKeySource(cmd, &source)
	f.register(cmd)
	return cmd
}
