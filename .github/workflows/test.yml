name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", targets: lint test}
          - {python: "3.11", targets: test-oldest}
          - {python: "3.13", targets: test}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/setup-java@v4 # for Spark
        with: {distribution: temurin, java-version: 17}
      - run: make ${{ matrix.targets }}
        env:
          PIP_NO_CACHE_DIR: "1" # The disk has no room for a second copy of torch with CUDA.

  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/setup-java@v4
        with: {distribution: temurin, java-version: 17}
      - if: runner.os == 'macOS'
        run: brew install libomp
      - run: pip install --constraint constraints.txt --editable ".[test]"
      # The tests hold OpenMP to one thread and set UTF-8, so these commands come first, without.
      - name: Run as a user would
        shell: bash
        working-directory: ${{ runner.temp }}
        run: |
          defcvr simulate output=shop.csv dataset.rows=50000
          log=(dataset=log dataset.path=shop.csv dataset.click_time=clicked_at
               dataset.conversion_time=bought_at 'dataset.categorical=[campaign,device]')
          defcvr audit "${log[@]}"
          defcvr backtest "${log[@]}" cutoffs=1 'methods=[lightgbm,logreg_fsiw,auto]'
          defcvr train "${log[@]}" hydra.run.dir=run
          defcvr predict model=run/model input=shop.csv output=scored.csv
      - run: pytest -q --numprocesses auto --dist worksteal
        env:
          PYTHONUTF8: "1"
