PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# A worker takes whole files, since a file's tests share fixtures. WORKERS=0 runs them in one process.
WORKERS ?= 2
SIDE_BY_SIDE := -n $(WORKERS) --dist loadfile --no-loadscope-reorder
# The tests marked `full` are the bulk of each kind of check. Only `make test-full` runs them.
BULK ?= and not full
# Tests skip without these: a checkout of Diffulex, and the newest Python that we support.
DIFFULEX ?= $(or $(DIFFULEX_CHECKOUT),$(wildcard $(HOME)/.cache/raybench/Diffulex))
RAYBENCH_NEWEST_PYTHON ?= $(firstword $(wildcard /usr/bin/python3.13 $(HOME)/.pyenv/versions/3.13*/bin/python))
export RAYBENCH_NEWEST_PYTHON
export DIFFULEX_CHECKOUT := $(DIFFULEX)

.PHONY: demo test test-full test-slow test-alone test-one-core test-diffulex lint bench lock

demo: $(READY)
	$(BIN)/raybench run sweeps/quickstart.yaml --out results/quickstart
	$(BIN)/raybench best results/quickstart --within 3
	$(BIN)/raybench report results/quickstart --within 3 --out results/quickstart/report.html

# The workers use the cores already, so more threads in each would only wait for each other.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest $(SIDE_BY_SIDE) -m "not slow and not diffulex"

test-full: $(READY)
	$(MAKE) test test-slow test-diffulex BULK=

# The first pass also makes Ray's token on a new machine, for which two workers would race.
test-slow: $(READY)
	$(MAKE) --jobs 2 test-alone test-one-core
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "slow and not alone and not one_core and not diffulex $(BULK)"

test-alone: $(READY)
	$(BIN)/pytest -m "slow and alone and not diffulex $(BULK)"

test-one-core: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "slow and one_core and not diffulex $(BULK)"

# make test-diffulex DIFFULEX=path/to/checkout
test-diffulex: $(READY)
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "diffulex $(BULK)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# make bench [ONLY="block_tree overhead"] [DIFFULEX=path/to/checkout]
bench: $(READY)
	@$(BIN)/python -m benchmarks $(ONLY)

# Writes the versions in .venv to the lock file. torch loses its local label, so that any build of it will do.
lock:
	$(BIN)/pip freeze --exclude-editable | grep -Eiv '^(nvidia-|cuda-)' | sed 's/+[a-z0-9.]*$$//' > requirements.lock

$(READY): pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[dev]"
	touch $@
