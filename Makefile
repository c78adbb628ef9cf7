PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)-lowest
QUICK := tests/unit \
	$(patsubst %,tests/service/test_%.py,batches buffers episodes episode_model http model priorities queue roles)

.PHONY: help demo test test-quick test-lowest lint bench
# Two pips must not write to one environment at once.
.NOTPARALLEL:

help:
	@echo "make demo [SEED=1]     train on CartPole through a private server"
	@echo "make test [ARGS=...]   run the tests"
	@echo "make test-quick        run the core of them, with no framework, in under a minute"
	@echo "make test-lowest       run those that need no framework, on the lowest versions allowed"
	@echo "make lint              check style and types"
	@echo "make bench [ARGS=...]  run the benchmarks"

demo: $(VENV)/.installed-examples
	$(BIN)/python examples/apex_cartpole.py $(if $(SEED),--seed $(SEED))

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest $(ARGS)

test-quick: $(VENV)/.installed-test-core
	$(BIN)/python -m pytest -p tests.support.without_frameworks $(QUICK) $(ARGS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest -p tests.support.without_frameworks $(ARGS)

# mypy reads the types of everything that the code imports.
lint: $(VENV)/.installed-lint $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-examples
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(LOWEST)/.installed: pyproject.toml .ci/lowest_versions.py | $(LOWEST)/bin/pip
	$(LOWEST)/bin/python .ci/lowest_versions.py server gymnasium > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --constraint $(LOWEST)/constraints.txt --editable '.[test-core]'
	@touch $@

$(BIN)/pip $(LOWEST)/bin/pip: %/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $*
