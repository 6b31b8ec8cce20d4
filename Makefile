PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the first install, such as PINS="torch==2.11.0 'numpy<2.4'".
PINS ?=
PYTEST_ARGS ?=

BIN := $(VENV)/bin

.PHONY: demo test test-compile lint

demo: $(VENV)/.installed
	$(BIN)/segment-gemm demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 -m 'not compiles' $(PYTEST_ARGS)

# Compiles the kernels for several GPUs, none of which has to be present, and reads the result.
test-compile: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 -m compiles $(PYTEST_ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e . $(PINS)
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[test]' $(PINS)
	touch $@ $(VENV)/.installed
