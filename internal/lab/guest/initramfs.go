package guest

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// buildInitramfs returns an uncompressed archive of init, busybox and the modules, which it gathers in root.
func buildInitramfs(ctx context.Context, wanted recipe, unpacked, version, root string) ([]byte, error) {
	busybox, err := staticBusybox()
	if err != nil {
		return nil, err
	}
	paths, err := moduleFiles(ctx, wanted.modules, unpacked, version)
	if err != nil {
		return nil, err
	}
	boot := filepath.Join(root, "boot")
	if err := os.MkdirAll(boot, 0o755); err != nil {
		return nil, err
	}
	members := "init\nboot\nboot/busybox\nboot/modules\n"
	var loadOrder string
	for _, path := range paths {
		module, err := readModule(ctx, path)
		if err != nil {
			return nil, err
		}
		name, _, _ := strings.Cut(filepath.Base(path), ".")
		if err := os.WriteFile(filepath.Join(boot, name+".ko"), module, 0o644); err != nil {
			return nil, err
		}
		members += "boot/" + name + ".ko\n"
		loadOrder += name + ".ko\n"
	}
	err = errors.Join(
		os.WriteFile(filepath.Join(root, "init"), wanted.init, 0o755),
		os.WriteFile(filepath.Join(boot, "busybox"), busybox, 0o755),
		os.WriteFile(filepath.Join(boot, "modules"), []byte(loadOrder), 0o644))
	if err != nil {
		return nil, err
	}
	return run(ctx, root, []byte(members), "cpio", "--create", "--format=newc", "--quiet")
}

// moduleFiles lists the modules, each after those that it needs.
func moduleFiles(ctx context.Context, modules, unpacked, version string) ([]string, error) {
	if _, err := os.Stat(filepath.Join(unpacked, "lib", "modules")); err != nil {
		unpacked = filepath.Join(unpacked, "usr")
	}
	if _, err := run(ctx, "", nil, "depmod", "--basedir", unpacked, version); err != nil {
		return nil, err
	}
	argv := []string{"modprobe", "--config=/dev/null", "--dirname", unpacked, "--set-version", version, "--show-depends", "--all"}
	// It fails for a name that this kernel has dropped; only rbd's absence matters.
	plan, err := run(ctx, "", nil, append(argv, strings.Fields(modules)...)...)
	if !strings.Contains(string(plan), "/rbd.ko") {
		return nil, errors.Join(fmt.Errorf("kernel %s has no rbd module", version), err)
	}
	var paths []string
	for line := range strings.Lines(string(plan)) {
		if path, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod "); ok && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths, nil
}

// readModule returns a module with its signature and its BTF types hidden, as an emulated CPU is slow to check them.
func readModule(ctx context.Context, path string) ([]byte, error) {
	module, err := os.ReadFile(path)
	if tool := map[string]string{".xz": "xz", ".zst": "zstd"}[filepath.Ext(path)]; err == nil && tool != "" {
		module, err = run(ctx, "", module, tool, "-dc")
	}
	module = bytes.ReplaceAll(module, []byte("\x00.BTF\x00"), []byte("\x00.off\x00"))
	return bytes.TrimSuffix(module, []byte("~Module signature appended~\n")), err
}

func staticBusybox() ([]byte, error) {
	path, err := exec.LookPath("busybox")
	if err != nil {
		return nil, err
	}
	program, err := elf.Open(path)
	if err != nil {
		return nil, err
	}
	defer program.Close()
	if program.Section(".interp") != nil {
		return nil, fmt.Errorf("%s is not static: install busybox-static", path)
	}
	return os.ReadFile(path)
}
