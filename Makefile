PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint ui

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[all,dev]"
	touch $@

demo: install
	$(BIN)/python -m monai.bundle run --config_file bundles/knee_kl/configs/train.json

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

ui: install
	PATH="$(CURDIR)/$(BIN):$$PATH" mlflow/server.sh
