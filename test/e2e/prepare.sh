#!/bin/bash
# Installs and builds what the Kubernetes suite runs, with no image registry. Every step is cached.
#
#   prepare.sh            what "make test-e2e" needs
#   prepare.sh STEP...    some of: packages kubernetes sidecars workload plugin images released upstream guide build_settings
set -euo pipefail
cd "$(dirname "$0")/../.."

. scripts/cache.sh
kubernetes_version=1.34.3
released_commit=a81f9a5
mkdir -p "$cache/images"

packages() {
  scripts/install-packages buildah busybox-static containerd containernetworking-plugins \
    debian-archive-keyring debootstrap iproute2 nftables openssl runc ceph-common ceph-mon ceph-osd
}

kubernetes() { once kubernetes "$kubernetes_version" install_kubernetes; }
install_kubernetes() {
  command -v micromamba >/dev/null || die "micromamba is needed to install Kubernetes and Helm from conda-forge"
  rm -rf "$cache/kubernetes"
  micromamba create -y -q -p "$cache/kubernetes" -c conda-forge \
    kubernetes-{server,node,client}="$kubernetes_version" etcd kubernetes-helm=4.2
}

# archive NAME REFERENCES ROOT ENTRYPOINT [COMMAND] writes a one-layer image of the folder ROOT.
archive() {
  local work
  work=$(mktemp -d)
  tar -C "$3" -cf "$work/layer.tar" .
  printf '{"architecture":"%s","os":"linux","config":{"Env":["PATH=/bin"],"Entrypoint":%s,"Cmd":%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(go env GOARCH)" "$4" "${5:-null}" "$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)" >"$work/config.json"
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "${2// /\",\"}" >"$work/manifest.json"
  tar -C "$work" -cf "$cache/images/$1.tar" manifest.json config.json layer.tar
  rm -r "$work"
}

# The sidecars get their upstream names, so the chart's default versions must be the ones built here.
sidecars() {
  once sidecars "$(sha256sum <test/e2e/sidecars/go.mod)" build_sidecars
  install -D -m 644 -t "$cache/snapshot-crds" \
    "$(go list -C test/e2e/sidecars -m -f '{{.Dir}}' github.com/kubernetes-csi/external-snapshotter/client/v8)"/config/crd/*snapshot.*.yaml
}
build_sidecars() {
  local bin=$cache/sidecars package name version
  cd test/e2e/sidecars
  rm -rf "$bin"
  # Unoptimised, because the build is most of this suite's time on a new machine. Other builds share the standard library.
  CGO_ENABLED=0 GOGC=400 go build -trimpath -gcflags='all=-N -l -dwarf=false' -gcflags=std= -ldflags='-s -w' -o "$bin/" tool
  go list -f '{{.ImportPath}} {{.Module.Version}}' tool | while read -r package version; do
    name=${package##*/}
    install -D "$bin/$name" "$bin/root-$name/$name"
    archive "$name" "registry.k8s.io/sig-storage/$name:$version" "$bin/root-$name" "[\"/$name\"]"
  done
  rm -rf "$bin"
}

busybox_root() {
  local applet
  rm -rf "$1"
  install -D /bin/busybox "$1/bin/busybox"
  for applet in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox "$1/bin/$applet"; done
}

# Busybox and the record writer. The image is also every pod's sandbox.
workload() {
  local root=$cache/workload
  busybox_root "$root"
  CGO_ENABLED=0 go build -trimpath -o "$root/bin/writer" ./test/e2e/writer
  archive workload localhost/workload:e2e "$root" '["/bin/sh","-c","trap exit TERM; sleep inf & wait"]'
}

# It goes beside kubectl, which finds it there.
plugin() { CGO_ENABLED=0 go build -trimpath -o "$cache/kubernetes/bin/" ./cmd/kubectl-palisade; }

# Kubernetes' own storage tests, their runner, and stand-ins for the images that they pull.
upstream() { once upstream "$(declare -f build_upstream | cat - test/e2e/upstream/{go.mod,*.go,*/*.go} | sha256sum)" build_upstream; }
build_upstream() {
  local bin=$cache/upstream root=$cache/upstream/root file images=registry.k8s.io/e2e-test-images
  busybox_root "$root"
  # One test needs GNU's dd, and busybox's shell would run its own. Another needs "let", which dash lacks.
  rm "$root"/bin/{dd,sh}
  for file in /bin/dd /bin/bash $({ ldd /bin/dd; ldd /bin/bash; } | grep -oE '/[^ ]+'); do install -D "$file" "$root$file"; done
  ln -s bash "$root/bin/sh"
  install -d -m 1777 "$root/tmp"
  cd test/e2e/upstream
  export CGO_ENABLED=0 GOGC=400
  go test -c -vet=off -trimpath -ldflags='-s -w' -o "$bin/storage.test" .
  go build -trimpath -ldflags='-s -w' -o "$bin/" tool
  go build -trimpath -ldflags='-s -w' -o "$root/" ./agnhost
  archive upstream-shell "$(echo $images/{busybox:1.37.0-1,nginx:1.14-4,jessie-dnsutils:1.7})" "$root" null '["sh"]'
  archive upstream-agnhost "$images/agnhost:2.56 registry.k8s.io/pause:3.10.1" "$root" '["/agnhost"]' '["pause"]'
}

store() { buildah --root "$cache/buildah" --runroot "$cache/buildah-run" "$@"; }

# commit_folder IMAGE FOLDER DESTINATION stands in for pulling a base image.
commit_folder() {
  local container
  container=$(store from scratch)
  store add -q "$container" "$2" "$3" >/dev/null
  store commit -q --rm "$container" "$1" >/dev/null
}

# base_images SUITE makes localhost/debian:SUITE and localhost/go:host.
base_images() {
  debian_root "$1"
  once "image-debian-$1" 1 commit_folder "localhost/debian:$1" "$cache/debian-$1" /
  once go "$(go env GOVERSION)" commit_folder localhost/go:host "$(go env GOROOT)" /usr/local/go
}

export_image() {
  rm -f "$cache/images/$1.tar"
  store push -q "$2" "docker-archive:$cache/images/$1.tar:$2"
}

# build_settings [SUITE] prints the environment in which "make image" needs no registry.
build_settings() {
  echo "BASE_IMAGE=localhost/debian:${1:-forky}"
  echo GO_IMAGE=localhost/go:host
  echo "GOMODCACHE=$(go env GOMODCACHE)"
  # Buildah leaves a mount behind, hence the namespace.
  echo "ENGINE=unshare --mount buildah --root $cache/buildah --runroot $cache/buildah-run build --layers" \
    "--isolation chroot --pull-never --volume $(go env GOMODCACHE):/go/pkg/mod --volume $(go env GOCACHE):/root/.cache/go-build"
}

# build_images SOURCE SUITE TAG SUFFIX is "make image" in the folder SOURCE, on the stand-in base images and with this
# machine's Go caches. It writes the archives palisadeSUFFIX and palisade-lab-cephSUFFIX.
build_images() {
  local name settings
  base_images "$2"
  go list -C "$1" -deps ./cmd/palisade >/dev/null # downloads the modules
  mapfile -t settings < <(build_settings "$2")
  env "${settings[@]}" "$1/scripts/build-images" localhost/palisade "$3" >"$cache/images$4.log" 2>&1 ||
    { tail -n 30 "$cache/images$4.log" >&2; die "the Dockerfile did not build"; }
  for name in palisade palisade-lab-ceph; do
    once "$name$4" "$(store images -q --no-trunc "localhost/$name:$3")" export_image "$name$4" "localhost/$name:$3"
  done
}

images() { build_images . forky dev ""; }

# The released commit's chart and images, which "make test-upgrade" starts from.
released() {
  once released "$released_commit" build_released
  # TestImageNeedsCeph20 has no network. This build fails as that test expects, and leaves its packages in the cache.
  (build_images . trixie too-old -too-old) 2>/dev/null || true
}
build_released() {
  git cat-file -e "$released_commit^{commit}" || die "this clone lacks the released commit: run git fetch --unshallow"
  rm -rf "$cache/released"
  mkdir "$cache/released"
  git archive "$released_commit" | tar -x -C "$cache/released"
  build_images "$cache/released" trixie released -released
}

# What the first-hour guide takes for granted: a registry, and PostgreSQL's image, for which Debian's package stands in.
guide() {
  scripts/install-packages docker-registry prometheus
  base_images forky
  once postgres 1 build_postgres
}
build_postgres() {
  unshare --mount buildah --root "$cache/buildah" --runroot "$cache/buildah-run" build --isolation chroot --pull-never \
    --tag docker.io/library/postgres:18 test/e2e/testdata/postgres >"$cache/postgres.log" 2>&1 ||
    die "the stand-in for PostgreSQL's image did not build: see $cache/postgres.log"
  export_image postgres docker.io/library/postgres:18
}

if (($#)); then
  for step; do
    case $step in
      packages | kubernetes | sidecars | workload | plugin | images | released | upstream | guide | build_settings) "$step" ;;
      *) die "no step is called $step" ;;
    esac
  done
  exit
fi

[ "$(id -u)" = 0 ] || die "the Kubernetes suite needs root"
timed() {
  local start=$SECONDS
  "$1"
  echo "prepare.sh: $1 took $((SECONDS - start))s"
}
timed sidecars &
for step in packages kubernetes workload plugin images; do timed "$step"; done
wait $!
echo "prepared the Kubernetes suite in ${SECONDS}s"
