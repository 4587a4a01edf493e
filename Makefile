PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

OLDEST := $(CURDIR)/.venv/oldest
OLDEST_TESTS := \
	tests/ecosystem/test_crashes.py::test_a_shuffled_stream_resumes_split_by_node_under_spawn \
	tests/ecosystem/test_datasets.py \
	tests/ecosystem/test_webdataset.py \
	tests/hashing/test_batches.py \
	tests/hashing/test_start_up.py \
	tests/hugging_face/test_accelerate.py \
	tests/hugging_face/test_trainer.py \
	tests/sources/test_file_parquet.py \
	tests/sources/test_file_source.py \
	tests/trainer/test_versions.py \
	tests/wal/test_object_store.py

.PHONY: test test-oldest lint demo bench soak

test: .venv/.test
	$(BIN)/pytest -q -n 2 --dist worksteal

# Plugins are named, since a newer package in .venv may announce one that its older release lacks.
test-oldest: .venv/.oldest
	PYTHONPATH=$(OLDEST) NUMBA_CACHE_DIR=$(OLDEST)/.numba \
		$(BIN)/pytest -q --disable-plugin-autoload -p xdist -p timeout -n 2 --dist worksteal $(OLDEST_TESTS)

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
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

.venv/.oldest: .venv/.test .ci/oldest-versions.txt
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(OLDEST) --requirement .ci/oldest-versions.txt
	touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.core
	$(INSTALL) '.[$*]'
	touch $@
