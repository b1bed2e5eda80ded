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
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [demo, test, test-cluster]
    env:
      # torch's build for CPUs, which is a tenth of the size.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make setup
      - if: matrix.target != 'test-cluster'
        run: make ${{ matrix.target }}
      - if: matrix.target == 'test-cluster'
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends slurmctld slurmd slurm-client munge iproute2
          sudo make test-cluster
