# Needs no root, and any Python from 3.11: .ci/find-python finds or installs the version in .python-version.
# .venv serves; .venv-dev also trains, tests and lints.
PYTHON ?= python3
ARGS ?=

UV := .venv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode
EVERYTHING := --editable '.[train,avro,protobuf,storage]' --group dev
COMPILE_KERNELS := -m curbcast.operations.compile_kernels
DEV := PATH="$(CURDIR)/.venv-dev/bin:$$PATH"
# The test processes import numpy and PyTorch directly, so the thread limit in curbcast/cli.py does not apply to them.
PYTEST := OMP_NUM_THREADS=1 python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

PYTHON_VERSION := $(shell cat .python-version)
# Expands to FORCE if the environment $(1) is missing, broken or of another Python version.
force_if_stale = $(if $(filter $(PYTHON_VERSION).%,$(shell $(1)/bin/python --version 2>/dev/null)),,FORCE)

.PHONY: help demo test coverage lint install install-dev demo-models clean FORCE

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

demo: install ## run a simulated city; ARGS="--seconds 30" ends it by itself
	@exec .venv/bin/curbcast demo $(ARGS)

test: install-dev ## run the tests; ARGS go to pytest
	$(DEV) $(PYTEST) $(ARGS)

coverage: install-dev ## run the tests with line coverage, reported in the terminal and htmlcov/; ARGS go to pytest
	$(DEV) $(PYTEST) --cov --cov-report=term --cov-report=html $(ARGS)

lint: install-dev ## check style, types and the import rules
	@for check in "ruff check ." "ruff format --check ." "mypy curbcast" "lint-imports --no-cache"; do \
		echo "$$check"; .venv-dev/bin/$$check || failed=1; \
	done; exit $${failed:-0}

install: .venv/installed ## set up .venv/bin/curbcast, without PyTorch

install-dev: .venv-dev/installed ## set up .venv-dev/bin/curbcast, which can train too

demo-models: install-dev ## train the demo's models again; ARGS may name some
	.venv-dev/bin/python -m curbcast.demo.train_models $(ARGS)

clean: ## remove the environments
	rm -rf .venv .venv-dev

$(UV): $(call force_if_stale,.venv)
	python="$$(PYTHON='$(PYTHON)' .ci/find-python)" && "$$python" -m venv --clear .venv
	.venv/bin/python -m pip install --quiet --disable-pip-version-check uv

.venv/installed: pyproject.toml $(call force_if_stale,.venv) | $(UV)
	$(INSTALL) --python .venv/bin/python --editable .
	.venv/bin/python $(COMPILE_KERNELS)
	@touch $@

.venv-dev/bin/python: $(call force_if_stale,.venv-dev) | .venv/installed
	rm -rf .venv-dev
	.venv/bin/python .ci/train_env.py .venv-dev || { rm -rf .venv-dev; exit 1; }

.venv-dev/installed: pyproject.toml $(call force_if_stale,.venv-dev) | .venv-dev/bin/python
	$(INSTALL) --python .venv-dev/bin/python $(EVERYTHING)
	.venv-dev/bin/python $(COMPILE_KERNELS)
	@touch $@
