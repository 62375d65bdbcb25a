name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", torch: "2.13.0"}
          - {python: "3.13", torch: "2.13.0"}
          - {python: "3.11", torch: "2.11.0"}
          - {python: "3.12", torch: "2.14.1"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install --yes libosmesa6
      - run: make test TORCH=${{ matrix.torch }}
        env:
          PIP_NO_CACHE_DIR: "1"  # torch's CUDA build would not fit the disk twice

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
