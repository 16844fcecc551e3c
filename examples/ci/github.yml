# Fails a pull request that adds a leak, and marks the line. Copy it to .github/workflows/leak-gate.yml.
name: leak gate
on:
  pull_request:
  push:
    branches: [main]

permissions:
  actions: read  # The upload to code scanning needs it in a private repository.
  contents: read
  security-events: write  # For the upload to code scanning.

jobs:
  leakcheck:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # By path, here a submodule: other projects on PyPI are named btl and leakcheck.
      - run: pip install ./third_party/mpool
      # Any recipe of docs/add-to-ci.md can stand here.
      - run: |
          cmake -B build -DCMAKE_BUILD_TYPE=Debug -DMEMORYCHECK_TYPE=Valgrind -DMEMORYCHECK_COMMAND="$(command -v leakcheck)"
          cmake --build build
          LEAKCHECK_OPTS="--error-exitcode=0 --report-dir='$PWD/leak-reports'" ctest --test-dir build -T memcheck --output-on-failure
      - run: >
          leakcheck --merge leak-reports --baseline=leaks.json --handles=fail --require-activity=yes
          --annotate=github --sarif-file=leaks/leaks.sarif --html-file=leaks/leaks.html --json-file=leaks/leaks.json
      # Leave this step out if the repository has no code scanning. The annotations need none.
      - if: ${{ !cancelled() && hashFiles('leaks/leaks.sarif') != '' }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: leaks/leaks.sarif
          category: leakcheck
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: leak-report
          path: leaks/
