package sanity

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/ginkgo/v2/types"
	"github.com/onsi/gomega"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

const runnableSpecs = 102

// cephFS stands beside csi-sanity's two access types, for a mounted volume of a CephFS class.
const cephFS = "cephfs"

// Ginkgo runs once in a process, so all kinds of volume are in one test.
func TestSanity(t *testing.T) {
	// "make test-ceph18" sets this, as that Debian's manager loads no module and so makes no subvolume.
	withCephFS := os.Getenv("PALISADE_TEST_NO_CEPHFS") == "" && !harness.AllEncrypted()
	env := harness.Start(t, func(o *lab.Options) { o.Nodes, o.CephFS, o.NodeArgs = 1, withCephFS, []string{"--max-volumes=4"} })
	accessTypes := []string{"mount", "block"}
	if withCephFS {
		accessTypes = append(accessTypes, cephFS)
	}
	for _, accessType := range accessTypes {
		config := configFor(t, env, accessType)
		ginkgo.Describe(accessType, func() { t.Cleanup(sanity.GinkgoTest(&config).Finalize) })
	}
	var report types.Report
	ginkgo.ReportAfterSuite("keep the report", func(final types.Report) { report = final })
	gomega.RegisterFailHandler(ginkgo.Fail)
	suiteConfig, reporterConfig := ginkgo.GinkgoConfiguration()
	reporterConfig.NoColor, reporterConfig.SilenceSkips = true, true
	ginkgo.RunSpecs(t, "csi-sanity", suiteConfig, reporterConfig)

	for _, accessType := range accessTypes {
		passed, skips := tally(report, accessType)
		t.Logf("%s: %d passed, skipped %v", accessType, passed, skips)
		if passed != runnableSpecs || len(skips) > 0 {
			t.Errorf("%s: %d passed and %v were skipped, want %d and none", accessType, passed, skips, runnableSpecs)
		}
	}
}

func tally(report types.Report, accessType string) (passed int, skips map[string]int) {
	skips = map[string]int{}
	for _, spec := range report.SpecReports.WithLeafNodeType(types.NodeTypeIt) {
		switch {
		case spec.ContainerHierarchyTexts[0] != accessType:
		case spec.State == types.SpecStatePassed:
			passed++
		case spec.State == types.SpecStateSkipped:
			skips[spec.Failure.Message]++
		}
	}
	return passed, skips
}

// configFor has csi-sanity make its folders through the node's agent, as the node may be a guest.
func configFor(t *testing.T, env *harness.Env, accessType string) sanity.TestConfig {
	node := env.Node(lab.NodeName(1))
	config := sanity.NewTestConfig()
	config.Address, config.ControllerAddress = "unix://"+env.Socket(node.Name), "unix://"+env.Socket(lab.Controller)
	config.TargetPath, config.StagingPath = filepath.Join(node.Scratch, "target"), filepath.Join(node.Scratch, "staging")
	config.TestVolumeAccessType, config.TestVolumeParameters = accessType, map[string]string{"pool": "rbd"}
	config.TestVolumeSize, config.TestVolumeExpandSize = 320*harness.MiB, 384*harness.MiB
	config.TestNodeVolumeAttachLimit = true
	config.TestVolumeMutableParameters = map[string]string{"exclusivity": "pod", "maxWriteIops": "1000"}
	if harness.AllEncrypted() {
		config.TestVolumeParameters["encrypted"], config.SecretsFile = "true", filepath.Join(t.TempDir(), "secrets.yaml")
		secrets := "NodeStageVolumeSecret: {encryptionPassphrase: " + harness.Passphrase + "}"
		harness.Must(t, os.WriteFile(config.SecretsFile, []byte(secrets), 0o600))
	}
	if accessType == cephFS {
		config.TestVolumeAccessType, config.TestVolumeParameters = "mount", map[string]string{"fsName": lab.Filesystem}
		delete(config.TestVolumeMutableParameters, "maxWriteIops")
	}

	config.CreateTargetDir = func(path string) (string, error) { return path, node.Mkdir(harness.Context(t), path) }
	config.RemoveTargetPath = func(path string) error {
		_, err := node.Run(harness.Context(t), "rm", "-rf", "--one-file-system", path)
		return err
	}
	config.CreateStagingDir, config.RemoveStagingPath = config.CreateTargetDir, config.RemoveTargetPath
	config.CheckPath = func(path string) (sanity.PathKind, error) {
		switch info, err := node.Stat(harness.Context(t), path); {
		case errors.Is(err, fs.ErrNotExist):
			return sanity.PathIsNotFound, nil
		case err != nil:
			return "", err
		case info.Mode.IsDir():
			return sanity.PathIsDir, nil
		case info.Mode&os.ModeType == 0:
			return sanity.PathIsFile, nil
		}
		return sanity.PathIsOther, nil
	}
	return config
}
