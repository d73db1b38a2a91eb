PYTHON ?= python3
VENV ?= .venv
# The versions that the tests run with: dev, or lowest for the lowest that pyproject.toml allows, in a VENV of its own.
LOCK ?= dev
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
GROUPS := --group build --group dev --group clients
TASK := $(PYTHON) -m deploy.tasks

.PHONY: install demo test test-deploy soak lint bench lock up upgrade down scale backup restore add-user

demo: $(VENV)/run.stamp
	$(BIN)/python deploy/demo/run.py

install: $(VENV)/run.stamp

test: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -m "not containers" --numprocesses 3 --dist loadfile $(ARGS)

test-deploy: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -m containers tests/deploy $(ARGS)

soak: $(VENV)/dev.stamp
	$(BIN)/python -m tests.machine
	$(BIN)/python -m tests.deploy.soak $(ARGS)

# The Compose deployment: see docs/deploy.md.
up upgrade down scale:
	@$(TASK) $@ $(ARGS)

backup restore:
	@$(TASK) $@ "$(FILE)"

add-user:
	@$(TASK) $@ "$(NAME)"

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev.stamp
	$(BIN)/python -m compileall -q shared services
	$(BIN)/python -m tests.benchmarks $(ARGS)

lock: $(VENV)/dev.stamp
	$(COMPILE) pyproject.toml --all-extras $(GROUPS) -o requirements/dev.txt
	$(COMPILE) pyproject.toml --all-extras --group build --constraint requirements/dev.txt -o requirements/run.txt
	$(COMPILE) pyproject.toml --group build --constraint requirements/dev.txt -o requirements/image.txt
	$(COMPILE) pyproject.toml --all-extras --no-deps --resolution lowest-direct > $(VENV)/floors.txt
	$(COMPILE) pyproject.toml --all-extras $(GROUPS) --constraint $(VENV)/floors.txt -o requirements/lowest.txt

$(VENV)/run.stamp: requirements/run.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("batchbus needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --require-hashes --no-deps -r requirements/run.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q shared services
	touch $@

$(VENV)/dev.stamp: requirements/$(LOCK).txt $(VENV)/run.stamp
	$(PIP) --require-hashes --no-deps -r requirements/$(LOCK).txt
	touch $@
