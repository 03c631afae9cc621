#!/bin/bash
# Installs and builds what the Kubernetes suite runs, with no image registry. Every step is cached.
#
#   prepare.sh            everything
#   prepare.sh STEP...    some of: packages kubernetes sidecars workload images ceph18
set -euo pipefail
cd "$(dirname "$0")/../.."

cache=${PALISADE_E2E_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/palisade/e2e}
kubernetes_version=1.34.3
mkdir -p "$cache/images"

die() { echo "prepare.sh: $*" >&2; exit 1; }

# once NAME KEY COMMAND... runs the command unless it last succeeded with the same key.
once() (
  stamp=$cache/$1.stamp key=$2
  shift 2
  exec 9>>"$stamp"
  flock 9
  [ "$(<"$stamp")" != "$key" ] || exit 0
  : >"$stamp"
  "$@" 9>&-
  echo "$key" >"$stamp"
)

packages() {
  scripts/install-packages buildah busybox-static containerd containernetworking-plugins debian-archive-keyring debootstrap \
    iproute2 nftables openssl runc ceph-common ceph-mon ceph-osd
}

kubernetes() { once kubernetes "$kubernetes_version" install_kubernetes; }
install_kubernetes() {
  command -v micromamba >/dev/null || die "micromamba is needed to install Kubernetes and Helm from conda-forge"
  rm -rf "$cache/kubernetes"
  micromamba create -y -q -p "$cache/kubernetes" -c conda-forge \
    kubernetes-{server,node,client}="$kubernetes_version" etcd kubernetes-helm=4.2
}

# archive NAME REFERENCE ROOT ENTRYPOINT writes a one-layer image of the folder ROOT.
archive() {
  local work
  work=$(mktemp -d)
  tar -C "$3" -cf "$work/layer.tar" .
  printf '{"architecture":"%s","os":"linux","config":{"Env":["PATH=/bin"],"Entrypoint":%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(go env GOARCH)" "$4" "$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)" >"$work/config.json"
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$2" >"$work/manifest.json"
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

# Busybox and the record writer. The image is also every pod's sandbox.
workload() {
  local root=$cache/workload applet
  rm -rf "$root"
  install -D /bin/busybox "$root/bin/busybox"
  for applet in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  CGO_ENABLED=0 go build -trimpath -o "$root/bin/writer" ./test/e2e/writer
  archive workload localhost/workload:e2e "$root" '["/bin/sh","-c","trap exit TERM; sleep inf & wait"]'
}

store() { buildah --root "$cache/buildah" --runroot "$cache/buildah-run" "$@"; }

# commit_folder IMAGE FOLDER DESTINATION stands in for pulling a base image.
commit_folder() {
  local container
  container=$(store from scratch)
  store add -q "$container" "$2" "$3" >/dev/null
  store commit -q --rm "$container" "$1" >/dev/null
}

build_debian() {
  local root=$cache/debian
  rm -rf --one-file-system "$root"
  debootstrap --variant=minbase trixie "$root" >"$cache/debootstrap.log" || die "debootstrap failed: see $cache/debootstrap.log"
  rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale,man}/*
  echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
  # This machine's clock may differ from the archive's, as its own apt settings would say.
  apt-config dump Acquire::Check-Valid-Until Acquire::Check-Date Acquire::http::Proxy >"$root/etc/apt/apt.conf.d/host"
  commit_folder localhost/debian:13 "$root" /
  rm -rf --one-file-system "$root"
}

export_image() {
  rm -f "$cache/images/$1.tar"
  store push -q "localhost/$1:dev" "docker-archive:$cache/images/$1.tar:localhost/$1:dev"
}

images() {
  once debian 13 build_debian
  once go "$(go env GOVERSION)" commit_folder localhost/go:host "$(go env GOROOT)" /usr/local/go
  go list -deps ./cmd/palisade >/dev/null # downloads the modules
  # This is "make image", on the stand-in base images and with this machine's Go caches. Buildah leaves a mount behind.
  BASE_IMAGE=localhost/debian:13 GO_IMAGE=localhost/go:host \
    ENGINE="unshare --mount buildah --root $cache/buildah --runroot $cache/buildah-run build --layers --isolation chroot --pull-never
      --volume $(go env GOMODCACHE):/go/pkg/mod --volume $(go env GOCACHE):/root/.cache/go-build" \
    scripts/build-images localhost/palisade dev >"$cache/images.log" 2>&1 ||
    { tail -n 30 "$cache/images.log" >&2; die "the Dockerfile did not build"; }
  local name
  for name in palisade palisade-lab-ceph; do
    once "$name" "$(store images -q --no-trunc "localhost/$name:dev")" export_image "$name"
  done
}

# The root that "make test-ceph18" runs in: the lab's Ceph image, with the lab's tools.
ceph18() {
  scripts/install-packages buildah debian-archive-keyring debootstrap
  once debian 13 build_debian
  once ceph18 13 build_ceph18
}
build_ceph18() {
  local container
  store build --layers --isolation chroot --pull-never --target lab-ceph --build-arg BASE_IMAGE=localhost/debian:13 \
    --tag localhost/ceph18 .
  container=$(store from --pull-never localhost/ceph18)
  store run --isolation chroot --env DEBIAN_FRONTEND=noninteractive "$container" -- \
    sh -c 'apt-get -qq update && apt-get -qq -y --no-install-recommends install ceph-common iproute2'
  rm -rf --one-file-system "$cache/ceph18"
  cp -a "$(store mount "$container")" "$cache/ceph18"
  store rm "$container" >/dev/null
}

if (($#)); then
  for step; do
    case $step in
      packages | kubernetes | sidecars | workload | images | ceph18) "$step" ;;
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
for step in packages kubernetes workload images; do timed "$step"; done
wait $!
echo "prepared the Kubernetes suite in ${SECONDS}s"
