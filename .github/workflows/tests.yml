# The tests of `make test` on each system that nonlin compiles for. docs/platforms.md says which have been run.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      # Each worker has a core, so its idle threads should sleep and not spin.
      OMP_WAIT_POLICY: passive
      OPENBLAS_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Windows has no make.
      - run: python -m pip install --no-cache-dir -r requirements-dev.txt -e .
      - run: python -m nonlin info
      - run: python -m pytest -q -n auto --dist worksteal
