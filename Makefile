PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint ablation

demo: .venv/runtime
	$(BIN)/quantkit calibrate --dataset datasets.txt

test: .venv/dev
	$(BIN)/pytest --numprocesses=auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict quantkit

ablation: .venv/runtime
	$(BIN)/pip install --quiet --editable '.[benchmarks]'
	$(BIN)/python benchmarks/ablation.py

.venv/runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
