PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# io_uring counts pins across all of an ordinary user's processes, so one test worker could use up another's limit.
WORKERS ?= $(shell [ $$(id -u) = 0 ] || [ $$(ulimit -l) = unlimited ] && echo 2 || echo 1)

.PHONY: demo build build-checked wheel test test-extended test-checked test-slow test-oldest test-rdma test-arm gpu-kit test-gpu coverage soak bench docs lint venv

demo: build
	$(BIN)/mpool replay --backend auto scenarios/teardown/orphaned-pool.scn scenarios/teardown/no-ports.scn

# These compile a library only if its source has changed. The script compares contents, and not times.
build: $(VENV)/.installed
	@$(BIN)/python tools/build_libraries.py >/dev/null

build-checked: build
	@$(BIN)/python tools/build_libraries.py --checked >/dev/null

# The wheel is built from the sdist, and then tagged with the oldest glibc that it runs on.
wheel: $(VENV)/.installed-test
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test: CHOSEN = not extended
test-extended: CHOSEN = extended
test test-extended: $(VENV)/.installed-test build
	$(BIN)/pytest -q -n $(WORKERS) -m '$(CHOSEN) and not slow and not checked' $(ARGS)

# The core's tests again, on kernels that assert their invariants.
test-checked: export MPOOL_DEBUG = 1
test-checked: $(VENV)/.installed-test build-checked
	$(BIN)/pytest -q -n $(WORKERS) -m 'not slow' $(addprefix tests/mpool/,kernels/test_checked_build.py cache heap freshness state transport api) $(ARGS)

test-slow: $(VENV)/.installed-test build
	$(BIN)/pytest -q -n $(WORKERS) -m slow --ignore tests/guest $(ARGS)

# The kernels are compiled by the oldest Numba too, and are not left for the other environments.
test-oldest: export PIP_CONSTRAINT = $(CURDIR)/tests/oldest.txt
test-oldest: export PIP_BUILD_CONSTRAINT = $(PIP_CONSTRAINT)
test-oldest:
	rm -rf mpool/_native/lib
	$(MAKE) test test-extended VENV=$(VENV)/oldest; status=$$?; rm -rf mpool/_native/lib; exit $$status

test-rdma: $(VENV)/.installed-test build
	$(BIN)/python tests/guest/run.py $(ARGS)

test-arm: $(VENV)/.installed-test
	$(BIN)/python tests/arm/run.py $(ARGS)

# All that `make test-gpu` needs beside torch and numpy, for a machine with no network. It is a few MiB.
GPU_KIT := build/gpu-kit
GPU_PYTHON_VERSION ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
gpu-kit: build
	rm -rf $(GPU_KIT)
	$(BIN)/pip install -q --no-compile --only-binary :all: --python-version $(GPU_PYTHON_VERSION) --target $(GPU_KIT) pytest hypothesis rich msgspec
	tar cf $(GPU_KIT)/libraries.tar --exclude '*.parts' btl/_transports/uring/lib leakcheck/_watcher/lib mpool/_native/lib

# It needs a GPU, and a $(PYTHON) that has a CUDA build of torch. It installs nothing.
test-gpu:
	[ -d $(GPU_KIT) ] || $(MAKE) gpu-kit
	tar xf $(GPU_KIT)/libraries.tar --skip-old-files
	PYTHONPATH=$(CURDIR):$(CURDIR)/$(GPU_KIT) TESTS_USE_GPU=1 $(PYTHON) -m pytest -q tests/gpu $(ARGS)
	PYTHONPATH=$(CURDIR):$(CURDIR)/$(GPU_KIT) $(PYTHON) benchmarks/cuda_copies.py

# It reports even if tests fail, and then fails. `coverage html` shows the same data line by line.
# The tests that are left out end with no file descriptor to spare, and coverage.py needs one to save its data.
coverage: $(VENV)/.installed-test $(VENV)/.installed-coverage build
	rm -rf build/coverage
	mkdir -p -m 1777 build/coverage  # Some tests' children become another user.
	$(BIN)/coverage run -m pytest -q -n $(WORKERS) -k 'not no_descriptors and not RLIMIT_NOFILE' $(ARGS); status=$$?; \
		$(BIN)/coverage combine -q && $(BIN)/coverage report && exit $$status

soak: $(VENV)/.installed-test build
	$(BIN)/python tests/soak.py $(ARGS)

# UCX's wheel goes into a folder of its own, so that the tests still find the system's UCX.
bench: build
	[ -d $(VENV)/ucx ] || $(BIN)/pip install -q --no-deps --target $(VENV)/ucx libucx-cu12
	$(BIN)/python benchmarks/run.py $(ARGS)

docs: $(VENV)/.installed-docs build
	$(BIN)/python tools/build_reference.py
	$(BIN)/python tools/build_site.py

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/check_layers.py

venv: $(VENV)/.installed-test

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Each install brings Numba, with which `make build` compiles the kernels again.
$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[jit]'
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[jit,$*]'
	touch $@ $(VENV)/.installed
