PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test lint bench
# Two pips must not write to one environment at once.
.NOTPARALLEL:

help:
	@echo "make demo [SEED=1]     train on CartPole through a private server"
	@echo "make test [ARGS=...]   run the tests"
	@echo "make lint              check style and types"
	@echo "make bench [ARGS=...]  run the benchmarks"

demo: $(VENV)/.installed-examples
	$(BIN)/python examples/apex_cartpole.py $(if $(SEED),--seed $(SEED))

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest $(ARGS)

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

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
