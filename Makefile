PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
# Outside $(BIN), where a local VM would take it for its own.
UV := .venv/uv/bin/uv
UV_VERSION := $(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' startup-scripts/autoscaler_node/install/uv.py)
PINNED := --quiet --constraint pins.txt
install = { test -x $(UV) && $(UV) pip install --python $(BIN)/python $(PINNED) --editable $(1); } \
	|| $(PIP) install --no-compile $(PINNED) --editable $(1)

# Most of what is installed is never imported, so bytecode is made at first use, and has to be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-system test-vm test-install storms check format pins clean

demo: .venv/runtime
	@$(BIN)/autoscaler demo

# The quick tier has every test that is not marked `integration`, `system` or `vm`.
test: .venv/dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal

# A file stays on one worker, as its tests share costly fixtures. tests/conftest.py puts the longest files first.
# These tests often wait, so three workers suit two cores.
test-integration test-system: test-%: .venv/dev
	$(BIN)/pytest -m $* --numprocesses 3 --dist loadfile --no-loadscope-reorder

# This is not in CI, because emulation takes minutes.
test-vm: .venv/dev
	$(BIN)/pytest -m vm --capture no tests/vm

test-install:
	PYTHON=$(PYTHON) tests/install.sh

storms: .venv/dev
	$(BIN)/python -m tests.storm --runs 2000

check: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry autoscaler providers startup-scripts
	$(BIN)/shellcheck .ci/run $$(find providers startup-scripts tests -name '*.sh')

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Needs uv. Add UPGRADE=--upgrade to move to the newest versions.
pins:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet $(UPGRADE) --output-file pins.txt

clean:
	rm -rf .venv dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@# uv is several times quicker than pip, but would pass over an index that pip has been given.
	@$(PIP) config list | grep -qE '\.(index-url|no-index)=' \
		|| $(PIP) install --quiet --no-compile --only-binary :all: --target .venv/uv uv==$(UV_VERSION) || true

.venv/runtime: pyproject.toml pins.txt | $(BIN)/pip
	@echo Installing into .venv
	@$(call install,.)
	@touch $@

.venv/dev: pyproject.toml pins.txt | $(BIN)/pip
	@echo Installing into .venv, with the tools for tests
	@$(call install,'.[dev]')
	@# Or else each of pytest's workers would compile the same files, all at the same time.
	@$(BIN)/python -W ignore -c 'import google.cloud.compute_v1' & $(BIN)/pytest --collect-only >/dev/null; wait
	@touch $@ .venv/runtime
