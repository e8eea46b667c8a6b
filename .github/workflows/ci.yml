name: ci

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  project:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get install -y libzstd-dev doctest-dev libibverbs1
      - run: pip install nox
      - run: nox -s lint types imports unit native package check
      - run: nox -s native -- asan tsan

  released:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the last release and its tests come from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get install -y libzstd-dev libibverbs1 libssl-dev
      - run: pip install nox
      - run: nox -s released upgrade

  releases:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    outputs:
      tested: ${{ steps.read.outputs.tested }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        shell: python
        run: |
          import json, os, tomllib
          with open("compat_matrix.toml", "rb") as file:
              engines = tomllib.load(file)
          tested = [f"{name}=={v}" for name, table in engines.items() for v in table.get("tested", [])]
          with open(os.environ["GITHUB_OUTPUT"], "a") as output:
              print(f"tested={json.dumps(tested)}", file=output)

  engine:
    needs: releases
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        release: ${{ fromJSON(needs.releases.outputs.tested) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get install -y libzstd-dev fuse3 libssl-dev
      - run: pip install nox
      - run: nox -s matrix -- "$RELEASE"
        env:
          RELEASE: ${{ matrix.release }}

  chaos:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get install -y libzstd-dev
      - run: pip install nox
      - run: nox -s chaos -- --requests 100 -k hybrid

  latest:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get install -y libzstd-dev libssl-dev
      - run: pip install nox
      - run: nox -s latest -- --format markdown >> "$GITHUB_STEP_SUMMARY"
