PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
SLOW := slow or browser or external

.PHONY: install label deploy test-programs test-tools demo test test-slow test-all test-oldest lint ui

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[all,dev]"
	touch $@

label: install
	scripts/install_label.sh $(BIN)/python

deploy: install
	scripts/install_deploy.sh $(BIN)/python

test-programs:
	scripts/install_test_programs.sh

test-tools: label deploy test-programs node_modules/.package-lock.json

demo: install
	$(BIN)/python -m monai.bundle run --config_file bundles/knee_kl/configs/train.json

test: install
	$(PYTEST) -m "not ($(SLOW))"

test-slow: install
	$(PYTEST) -m "$(SLOW)"

test-all: test test-slow

test-oldest:
	scripts/test_oldest.sh

node_modules/.package-lock.json: package-lock.json
	npm ci

lint: install node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	npm run --silent lint

ui: install
	PATH="$(CURDIR)/$(BIN):$$PATH" mlflow/server.sh
