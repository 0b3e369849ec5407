PYTHON ?= python3
BIN := .venv/bin
# Before anything that needs it, so that no other package picks the version.
TORCH := torch==2.13.0
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10
OLD_STACK := accelerate==0.27.2 transformers==4.40.2 peft==0.10.0

export SAFELAUNCH_TEST_OLD_PYTHON := $(CURDIR)/.venv-old/bin/python

.PHONY: demo test test-all test-fast soak lint bench

demo: .venv/has-demo
	$(BIN)/python demo/story.py

test: .venv/has-test .venv-old/has-old-stack
	$(PYTEST) $(addprefix --deselect=,$(shell grep ^tests/ tests/extended.txt))

test-all: .venv/has-test .venv-old/has-old-stack
	$(PYTEST)

test-fast: .venv/has-test
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal tests/unit tests/e2e/test_endings.py

soak: .venv/has-test
	$(BIN)/python -m tests.soak

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-test
	$(BIN)/python -m benchmarks

.PRECIOUS: %/has-torch
%/has-torch:
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(TORCH)
	touch $@

.venv/has-demo .venv/has-test .venv/has-lint: .venv/has-%: pyproject.toml .venv/has-torch
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv-old/has-old-stack: pyproject.toml .venv-old/has-torch
	.venv-old/bin/pip install --quiet $(OLD_STACK) --editable .
	touch $@
