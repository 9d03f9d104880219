PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -rs -n auto --dist loadfile

# The tests of all that depends on the version of JAX: its private names, its lowering, its types and its XLA.
JAX_TESTS := tests/jax_runtime/test_lowering.py tests/jax_runtime/test_kernels.py tests/api/test_interface.py \
	tests/api/test_explicit.py tests/api/test_compose.py tests/api/test_files.py tests/stablehlo/test_numbers.py

.PHONY: demo test lint test-jax sweeps bench clean

demo: $(VENV)/.runs
	$(BIN)/shardwright demo

test: lint
	$(PYTEST)

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-jax: $(VENV)/.tests
	$(PYTEST) $(JAX_TESTS)

# Every test, with the long sweeps, and with the emitters that users' programs get.
sweeps: $(VENV)/.tests
	SHARDWRIGHT_TEST_DEFAULT_EMITTERS=1 $(PYTEST) -m ""

bench: $(VENV)/.runs
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf $(VENV) .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.runs: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.tests: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[dev]'
	touch $(VENV)/.runs $@
