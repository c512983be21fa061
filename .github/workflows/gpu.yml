name: GPU

# Never for pull requests, which would run strangers' code on the runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# Some cases read how much of the card's memory is free.
concurrency: gpu

jobs:
  gpu:
    # The GPU's compute capability, such as 90. A repository that does not set it has no such runner.
    if: vars.GPU_ARCH != ''
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    container:
      image: rust:1-bookworm
      options: --init --gpus all --shm-size 8g
    env:
      GPU_ARCH: ${{ vars.GPU_ARCH }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - run: cargo xtask behaviour --on native,gpu --arch "$GPU_ARCH"
      - run: cargo xtask matrix --on native,gpu --arch "$GPU_ARCH"
