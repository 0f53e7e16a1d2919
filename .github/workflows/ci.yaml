# Tests every change, and publishes a release for a tag such as v0.1.0.
# Publishing needs the repository variable REGISTRY: a registry and a path in it, in lower case.
name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: [v*]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      # The clusters need root, and their programs come from conda-forge. Under CI=true, a missing tool is a failure.
      - run: sudo env "PATH=$PATH:$CONDA/bin" "RUSTUP_HOME=$HOME/.rustup" CI=true make test

  build:
    if: github.ref_type == 'tag'
    needs: test
    strategy:
      matrix:
        include: [{arch: amd64, runner: ubuntu-24.04}, {arch: arm64, runner: ubuntu-24.04-arm}]
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - run: test "v$(make -s version)" = "$GITHUB_REF_NAME"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: tests/release --with-cargo-install
      # This image has an old C library, so that the archives run widely.
      - run: |
          docker run --rm --volume "$PWD:/src" --volume "$(command -v helm):/usr/local/bin/helm" --workdir /src \
            --env CARGO_TARGET_DIR=target/portable rust:1.95-bullseye \
            make dist REPOSITORY="${REGISTRY:?set the variable REGISTRY}/shardgate"
      - env: &login
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          image=$REGISTRY/shardgate:${GITHUB_REF_NAME#v}-$ARCH
          docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$TOKEN"
          make image ENGINE=docker IMAGE="$image" BUILD_FLAGS='--build-context binaries=target/portable/release'
          docker push "$image"
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: dist}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - env: *login
        run: |
          image=$REGISTRY/shardgate:${GITHUB_REF_NAME#v}
          docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$TOKEN"
          docker buildx imagetools create --tag "$image" "$image"-{amd64,arm64}
          helm registry login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$TOKEN"
          helm push dist/shardgate-*.tgz "oci://$REGISTRY/charts"
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- *) >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes dist/* SHA256SUMS
