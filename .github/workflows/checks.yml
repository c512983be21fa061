name: Checks

on:
  push:
    branches: ["**"]
  pull_request:
  workflow_call:
    inputs:
      tag:
        type: string

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # Debian, whose Chromium is an ordinary package.
    container:
      image: rust:1-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - run: apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core openssh-server groff-base zsh fish
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" && rustup component add clippy rustfmt
      - run: cargo fmt --all --check
      - run: cargo clippy --workspace --all-targets --locked -- -D warnings
      - run: cargo xtask licences
      - run: cargo xtask workflows
      - run: cargo xtask test

  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # CUDA 11.8 comes from Debian 12.
    container:
      image: rust:1-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - run: cargo xtask matrix

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      TAG: ${{ inputs.tag }}
      URL: ${{ inputs.tag && format('{0}/{1}/releases/download/{2}', github.server_url, github.repository, inputs.tag) }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - run: rustup update stable && rustup target add aarch64-unknown-linux-gnu
      - run: cargo xtask dist --tag "$TAG" --url "$URL"
      - run: cargo xtask packages --git
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  images:
    needs: packages
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: target/dist
      - uses: docker/setup-qemu-action@v3
      - run: cargo xtask images
