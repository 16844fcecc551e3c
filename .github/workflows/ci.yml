# .ci/run holds the list of tools and of make targets, so this workflow only gives it a machine to run on.
name: ci
on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: debian:12  # .ci/run names this release's packages.
      # Docker's default profile refuses io_uring, userfaultfd, ptrace and new namespaces, and the tests use them all.
      options: --privileged --init --shm-size=1g
    steps:
      - name: Install what .ci/run starts from
        run: |
          apt-get update -qq
          DEBIAN_FRONTEND=noninteractive apt-get install -y -qq git ca-certificates curl bzip2 python3-venv python3-dev
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Lint, test and run the demo
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run
