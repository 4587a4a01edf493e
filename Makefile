PYTHON ?= python3
# The version that CI runs. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: test lint demo bench soak

test: .venv/.test
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

demo: .venv/.core
	@$(BIN)/python examples/demo.py

bench: .venv/.bench
	$(BIN)/python -m benchmarks

soak: .venv/.test
	$(BIN)/python -m tests.soak --kills 1000

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.core
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
