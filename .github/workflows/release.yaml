# A tag such as v0.2.0 publishes the images, the chart, the archives and the kubectl plugin. See CONTRIBUTING.md.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  names:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: names
        run: |
          make check-version VERSION="${GITHUB_REF_NAME#v}"
          echo "version=${GITHUB_REF_NAME#v}" >>"$GITHUB_OUTPUT"
          echo "image=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"

  ci:
    needs: names
    uses: ./.github/workflows/ci.yaml

  # The driver links against librbd, so each architecture is built on its own machine.
  images:
    needs: names
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make dist-images
      - uses: actions/upload-artifact@v4
        with:
          name: images-${{ matrix.runner }}
          path: dist

  archives:
    needs: names
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The programs run with this C library and Ceph, and with any newer ones.
    container: golang:1.26-bookworm
    env:
      IMAGE: ${{ needs.names.outputs.image }}
      GOFLAGS: -buildvcs=false
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: archives-${{ matrix.runner }}
          path: dist

  publish:
    needs: [names, ci, images, archives]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      IMAGE: ${{ needs.names.outputs.image }}
      VERSION: ${{ needs.names.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
          cache: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: make dist-plugin dist-chart checksums
      - name: Push the images and the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          buildah login --username "$GITHUB_ACTOR" --password-stdin "${IMAGE%%/*}" <<<"$TOKEN"
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "${IMAGE%%/*}" <<<"$TOKEN"
          make publish
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release create "$GITHUB_REF_NAME" --verify-tag --title "Palisade $VERSION" --notes-file CHANGELOG.md \
            dist/*.tar.gz dist/*.tgz dist/SHA256SUMS
