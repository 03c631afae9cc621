// Package guest runs the distribution's kernel under QEMU, for hosts whose own kernel has no rbd module.
package guest

import (
	"bytes"
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

//go:embed init.sh
var initScript []byte

// modules go into the initramfs with what they depend on. Those that a kernel has built in are passed over.
const modules = "virtio_pci virtio_net virtio_blk 9pnet_virtio 9p crc32c_generic ext4 xfs rbd loop fuse cbc ctr gcm ghash_generic"

// Image is a kernel and an initramfs, in the user's cache.
type Image struct {
	Kernel, Initramfs string
	// KVM is whether this machine's KVM can run the kernel. Without it guests are emulated.
	KVM bool
}

// Prepare returns the image, which it builds on first use from a kernel package that it downloads but does not install.
func Prepare(ctx context.Context, progress func(string)) (Image, error) {
	return PrepareWith(ctx, initScript, "", progress)
}

// recipe is what goes into an initramfs.
type recipe struct {
	init    []byte
	modules string
}

// PrepareWith is Prepare for a guest with another first process, and more modules.
func PrepareWith(ctx context.Context, init []byte, moreModules string, progress func(string)) (Image, error) {
	if runtime.GOARCH != "amd64" {
		return Image{}, fmt.Errorf("guests need an amd64 host, and this is %s", runtime.GOARCH)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		cache = "/var/cache"
	}
	wanted := recipe{init: init, modules: modules + " " + moreModules}
	digest := sha256.Sum256(slices.Concat(init, []byte(wanted.modules)))
	dir := filepath.Join(cache, "palisade", fmt.Sprintf("guest-%x", digest[:6]))
	if _, err := os.Stat(dir); err != nil {
		progress("fetching a kernel for the guests into " + dir)
		if err := build(ctx, dir, wanted); err != nil {
			return Image{}, fmt.Errorf("build the guests' image: %w", err)
		}
	}
	image := Image{Kernel: filepath.Join(dir, "kernel"), Initramfs: filepath.Join(dir, "initramfs")}
	image.KVM = image.bootsOnKVM(ctx)
	return image, nil
}

// build works aside and renames, so the cache never holds half an image.
func build(ctx context.Context, dir string, wanted recipe) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(dir), "building-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	unpacked, image := filepath.Join(work, "unpacked"), filepath.Join(work, "image")

	version, err := download(ctx, work, unpacked)
	if err != nil {
		// A new machine may have no package lists, and an old one lists kernels that are no longer served.
		if _, err := run(ctx, work, nil, "apt-get", "update"); err != nil {
			return err
		}
		if version, err = download(ctx, work, unpacked); err != nil {
			return err
		}
	}
	kernel, err := os.ReadFile(filepath.Join(unpacked, "boot", "vmlinuz-"+version))
	if err != nil {
		return err
	}
	config, _ := os.ReadFile(filepath.Join(unpacked, "boot", "config-"+version))
	if bytes.Contains(config, []byte("\nCONFIG_PVH=y")) {
		kernel = decompress(ctx, kernel)
	}
	initramfs, err := buildInitramfs(ctx, wanted, unpacked, version, filepath.Join(work, "root"))
	if err != nil {
		return err
	}
	err = errors.Join(os.Mkdir(image, 0o755),
		os.WriteFile(filepath.Join(image, "kernel"), kernel, 0o644),
		os.WriteFile(filepath.Join(image, "initramfs"), initramfs, 0o644))
	if err != nil {
		return err
	}
	if err := os.Rename(image, dir); err != nil && !errors.Is(err, os.ErrExist) { // another lab may have been quicker
		return err
	}
	return nil
}

var (
	imagePackage   = regexp.MustCompile(`Depends: linux-image-(\d\S+)`)
	kernelPackages = regexp.MustCompile(`Depends: (linux-(?:modules|binary|base)-(?:extra-)?\d\S+)`)
)

// download unpacks the current kernel of Debian or Ubuntu, and returns its version.
func download(ctx context.Context, work, unpacked string) (string, error) {
	depends, _ := run(ctx, work, nil, "apt-cache", "depends", "linux-image-amd64", "linux-image-generic")
	match := imagePackage.FindSubmatch(depends)
	if match == nil {
		return "", errors.New("apt knows neither linux-image-amd64 nor linux-image-generic")
	}
	version := string(match[1])
	packages := []string{"linux-image-" + version}
	more, _ := run(ctx, work, nil, "apt-cache", "depends", packages[0])
	for _, match := range kernelPackages.FindAllSubmatch(append(depends, more...), -1) {
		packages = append(packages, string(match[1]))
	}
	if _, err := run(ctx, work, nil, append([]string{"apt-get", "-qq", "download"}, packages...)...); err != nil {
		return "", err
	}
	entries, err := os.ReadDir(work)
	for _, entry := range entries {
		if err == nil && strings.HasSuffix(entry.Name(), ".deb") {
			_, err = run(ctx, work, nil, "dpkg-deb", "--extract", entry.Name(), unpacked)
		}
	}
	return version, err
}

// decompress returns the ELF kernel inside a bzImage, which saves an emulated guest seconds, or else the bzImage.
func decompress(ctx context.Context, bzImage []byte) []byte {
	for tool, magic := range map[string]string{"xz": "\xfd7zXZ\x00", "zstd": "\x28\xb5\x2f\xfd"} {
		if at := bytes.Index(bzImage, []byte(magic)); at >= 0 {
			// The tool complains of the bytes that follow the stream.
			if elf, _ := run(ctx, "", bzImage[at:], tool, "-dc"); bytes.HasPrefix(elf, []byte("\x7fELF")) {
				return elf
			}
		}
	}
	return bzImage
}

// run returns a command's standard output, even when it fails.
func run(ctx context.Context, dir string, stdin []byte, argv ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "env", argv...)
	cmd.Env = append(os.Environ(), "LC_ALL=C", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.Dir, cmd.Stdin, cmd.Stderr = dir, bytes.NewReader(stdin), &stderr
	stdout, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout, err
}
