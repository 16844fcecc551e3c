# A GitHub Actions workflow that fails the build on a leaked registration. Copy it to .github/workflows/.
name: leak gate
on: [push, pull_request]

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
      - run: pip install ./third_party/mpool pytest .
      - run: mpool info  # Compiles the kernels once, and shows what this runner allows.
      - run: pytest --leakcheck
      - run: leakcheck --require-activity=yes --html-file=leaks.html --junit-file=leaks.xml python train.py
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: leak-report
          path: leaks.*
