PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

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

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.core
	$(INSTALL) '.[$*]'
	touch $@
