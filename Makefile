PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
COMPOSE := docker compose --file deploy/compose.yaml

.PHONY: install demo test test-deploy soak lint bench lock up down

demo: .venv/run.stamp
	$(BIN)/python deploy/demo/run.py

install: .venv/run.stamp

test: .venv/dev.stamp
	$(BIN)/python -m pytest -m "not containers" --numprocesses 3 --dist loadfile $(ARGS)

test-deploy: .venv/dev.stamp
	$(BIN)/python -m pytest -m containers tests/deploy $(ARGS)

soak: .venv/dev.stamp
	$(BIN)/python -m tests.deploy.soak $(ARGS)

# Without Compose's own build, which needs BuildKit.
up:
	docker build --file deploy/Dockerfile $(if $(BASE_IMAGE),--build-arg BASE=$(BASE_IMAGE)) --tag $(or $(BATCHBUS_IMAGE),batchbus) .
	$(COMPOSE) up --detach --wait $(ARGS)

down:
	$(COMPOSE) down $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m compileall -q shared services
	$(BIN)/python -m tests.benchmarks $(ARGS)

lock: .venv/dev.stamp
	$(COMPILE) pyproject.toml --all-extras --group build --group dev --group clients -o requirements/dev.txt
	$(COMPILE) pyproject.toml --all-extras --group build --constraint requirements/dev.txt -o requirements/run.txt
	$(COMPILE) pyproject.toml --group build --constraint requirements/dev.txt -o requirements/image.txt

.venv/run.stamp: requirements/run.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("batchbus needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --require-hashes --no-deps -r requirements/run.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q shared services
	touch $@

.venv/dev.stamp: requirements/dev.txt .venv/run.stamp
	$(PIP) --require-hashes --no-deps -r requirements/dev.txt
	touch $@
