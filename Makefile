# Each target installs what it needs into $(VENV). ARGS goes to the command: make bench ARGS=--help

PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python -m
PYTEST := OMP_NUM_THREADS=1 $(RUN) pytest -q -p no:benchmark -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow bench lint
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-demo
	$(RUN) fastflow demo $(ARGS)

test: $(VENV)/has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow $(ARGS)

bench: $(VENV)/has-bench
	$(RUN) benchmarks $(ARGS)

lint: $(VENV)/has-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(RUN) pip install --editable ".[$*]"
	touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Expected Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
