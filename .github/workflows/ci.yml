name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      options: --privileged --shm-size 4g  # the tests make namespaces, and Ray keeps its objects in shared memory
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
