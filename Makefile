PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start many processes, and each would compile flydsl again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install -q --no-compile
# pip would use one core. Like pip, this passes over files that were written for a later Python.
COMPILE := $(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-all lint benchmark clean

demo: $(VENV)/.runtime
	$(BIN)/python examples/add_rmsnorm.py

test: lint
	$(PYTEST) --rotate

test-all: lint
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/mypy

benchmark: $(VENV)/.test
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	$(COMPILE)
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[test]'
	$(COMPILE)
	touch $@
