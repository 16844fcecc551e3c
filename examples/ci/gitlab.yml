# Fails a merge request that adds a leak, and lists it there. Add it to .gitlab-ci.yml.
leak-gate:
  image: python:3.12
  variables:
    GIT_SUBMODULE_STRATEGY: normal
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH  # GitLab compares a merge request with this run.
  before_script:
    # By path, here a submodule: other projects on PyPI are named btl and leakcheck.
    - pip install ./third_party/mpool meson ninja
  script:
    # Any recipe of docs/add-to-ci.md can stand here.
    - meson setup build
    - meson test -C build --wrapper "leakcheck --error-exitcode=0 --report-dir='$PWD/leak-reports'"
    - >
      leakcheck --merge leak-reports --baseline=leaks.json --handles=fail --require-activity=yes
      --gitlab-file=leaks/code-quality.json --junit-file=leaks/junit.xml
      --html-file=leaks/leaks.html --json-file=leaks/leaks.json
  artifacts:
    when: always
    paths: [leaks/]
    reports:
      codequality: leaks/code-quality.json
      junit: leaks/junit.xml
