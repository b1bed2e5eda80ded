name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm # .ci/run takes Slurm from Debian
      options: --privileged --init --shm-size=2g # the cluster tests make namespaces of their own
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        targets: [demo test, test-slow, test-cluster]
    env:
      # torch's build for CPUs, which is a tenth of the size, and which the simulator needs.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      TEST_SEED: ${{ github.sha }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run ${{ matrix.targets }}
