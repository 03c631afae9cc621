# The driver's image, and with --target lab-ceph the Ceph that the chart runs for labs.
# BASE_IMAGE is any Debian or Ubuntu with Ceph 20.2.4 or later; GO_IMAGE only has to hold /usr/local/go.
ARG BASE_IMAGE=docker.io/library/debian:forky-slim
ARG GO_IMAGE=docker.io/library/golang:1.26

FROM ${GO_IMAGE} AS go

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      librbd1 libcephfs2 ceph-fuse cryptsetup-bin ca-certificates e2fsprogs xfsprogs util-linux mount kmod \
 && apt-get clean && rm -rf /var/lib/apt/lists/*
# An older librados cannot read the keys that a new Ceph makes by default.
RUN oldest=20.2.4 found=$(dpkg-query -W -f '${source:Upstream-Version}' librados2) \
 && if dpkg --compare-versions "$found" lt "$oldest"; then \
      echo "BASE_IMAGE has Ceph $found, and the image needs $oldest or later" >&2; exit 1; \
    fi

FROM runtime AS ceph-daemons
# ceph-osd brings lvm2, whose install script would scan any disks of the build machine that it sees, and can hang on them.
# ceph-mon's fails unless a policy tells it to leave services alone.
RUN echo 'path-exclude=*/sbin/vgcfgbackup' >/etc/dpkg/dpkg.cfg.d/no-disk-scan \
 && printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod 755 /usr/sbin/policy-rc.d \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ceph-mon ceph-osd ceph-mgr ceph-mds \
 && apt-get clean && rm -rf /var/lib/apt/lists/*

# Built on the runtime stage, so that the driver links against the librbd it will run with.
FROM runtime AS toolchain
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      gcc libc6-dev librbd-dev librados-dev libcephfs-dev \
 && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=go /usr/local/go /usr/local/go
ENV PATH=/usr/local/go/bin:$PATH GOPATH=/go GOTOOLCHAIN=local

FROM toolchain AS build
WORKDIR /src
COPY . .
# Empty leaves the version that the source has.
ARG VERSION=
RUN go build -trimpath -buildvcs=false -ldflags "-s -w ${VERSION:+-X main.version=$VERSION}" -o /out/ \
      ./cmd/palisade ./cmd/palisade-ceph

FROM ceph-daemons AS lab-ceph
COPY --from=build /out/palisade-ceph /usr/local/bin/palisade-ceph

FROM runtime AS driver
COPY --from=build /out/palisade /usr/local/bin/palisade
ENTRYPOINT ["/usr/local/bin/palisade"]
