PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: bench test test-all pytest lint lab docs

bench: .venv/has-core
	$(BIN)/fused bench

# Side by side, since mypy alone would leave a core idle for a minute.
test: .venv/has-dev
	$(MAKE) --no-print-directory --jobs=2 lint pytest MARKS="not exhaustive"

test-all: .venv/has-dev
	$(MAKE) --no-print-directory --jobs=2 lint pytest

# A file stays with one worker, whose fixtures compile its kernels once.
# Tests start many processes, each of which would compile the package where bytecode is not written.
pytest: .venv/has-dev
	$(BIN)/python -m compileall -q fused tools
	$(BIN)/pytest -m "$(MARKS)" -n auto --maxprocesses=4 --dist=loadfile --benchmark-disable

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/has-lab
	$(BIN)/jupyter lab notebooks/01_before_after.ipynb

docs: .venv/has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

EXTRAS_dev := [dev,docs,onnx,models,cluster]
EXTRAS_docs := [docs]
EXTRAS_lab := [lab]

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing fused-bench$(EXTRAS_$*) into .venv"
	$(INSTALL) ".$(EXTRAS_$*)"
	@touch $@
