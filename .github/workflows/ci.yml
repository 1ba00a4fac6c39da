name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
  versions:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {set: oldest, python: "3.10"}
          - {set: newest, python: "3.13"}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python scripts/check_versions.py ${{ matrix.set }}
  # The test suite needs Linux, so macOS runs whole jobs.
  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./in-venv envpool-run check CartPole-v1
      - run: ./in-venv envpool-run CartPole-v1 --num-workers 4 --steps 20000
