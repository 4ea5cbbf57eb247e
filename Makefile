# Each target sets up .venv first. PYTHON picks the interpreter (3.11 or later for the pins).
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo docs test test-slow test-deepspeed test-trainers test-timm format benchmark triton-for-emulator

demo: .venv/.installed
	$(BIN)/lowbit compare

test: triton-for-emulator
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(PYTEST) -m "not slow"

test-slow: triton-for-emulator
	$(PYTEST) -m slow

test-deepspeed: .venv/.installed-deepspeed
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 tests/with_deepspeed

test-trainers: .venv/.installed-trainers
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 tests/with_trainers

test-timm: .venv/with-timm/.installed
	.venv/with-timm/bin/pytest -q tests/with_timm

docs: .venv/.installed-docs
	$(BIN)/mkdocs build

format: .venv/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

benchmark: .venv/.installed-dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/fidelity.py
	$(BIN)/python benchmarks/workloads.py
	$(BIN)/python benchmarks/host_time.py

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[plot]'
	touch $@

# The tests read one file of timm. It stays off the path, because importing it needs torchvision.
.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e '.[plot,dev]'
	$(BIN)/pip install -q -c constraints.txt --no-deps --upgrade --target .venv/timm timm
	touch $@

# The PTX emulator needs a newer Triton than the one that PyPI's torch requires. Any other install
# may put torch's back, so this runs before the tests every time.
triton-for-emulator: .venv/.installed-dev
	$(BIN)/pip install -q --no-deps "triton==3.9.0; sys_platform == 'linux'"

.venv/.installed-docs: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e '.[docs]'
	touch $@

.venv/.installed-deepspeed: .venv/.installed-dev
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install -q -c constraints.txt deepspeed
	touch $@

.venv/.installed-trainers: .venv/.installed-dev
	$(BIN)/pip install -q -c constraints.txt trl diffusers
	touch $@

# timm needs torchvision, which imports only beside the torch that it was built for. This takes 6 GB.
.venv/with-timm/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv/with-timm
	.venv/with-timm/bin/pip install -q torch==2.14.1 torchvision==0.29.1 $(shell grep -E '^(timm|pytest)==' constraints.txt) -e .
	touch $@

# The short set of tests under QEMU or Wine. Each sets up its own Python. See docs/platforms.md.
.PHONY: test-arm test-windows
test-arm test-windows: test-%:
	PYTHON=$(PYTHON) tests/platforms/set-up $*
	OMP_NUM_THREADS=1 tests/platforms/$*-python -m pytest -q @tests/platforms/short-set.txt
