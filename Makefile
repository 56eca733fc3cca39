PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-oldest lint bench

demo: $(VENV)/has-local
	@$(BIN)/celeriac demo

# Most tests wait on other processes, so there are more of them at once than there are cores.
test: $(VENV)/has-dev
	$(BIN)/pytest -q -n 5 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/has-dev
	$(BIN)/pytest -q -n 5 --dist worksteal -m slow $(ARGS)

# The core tests, on the oldest version that we allow of Python and of each dependency. Celery 5.5's threads
# pool can take minutes over a thousand tasks, so that one test is left out.
OLDEST = $(VENV)/oldest
OLDEST_PYTHON ?= 3.11
CORE = loop chord accepted attached task_tools limits crashes redis rented long_lived definitions workers
test-oldest: $(VENV)/has-dev
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct -e ".[django,otel,code,history]" --group oldest
	$(OLDEST)/bin/pytest -q -n 5 --dist worksteal $(CORE:%=tests/test_%.py) -m "not slow" -k "not (thousand and threads)" $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	luacheck --quiet orchestrator workers

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/has-local: pyproject.toml | $(BIN)/python
	@echo "Installing into $(VENV), once..."
	$(BIN)/python -m pip install --quiet -e ".[local]"
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[local,mcp,otel,django,code,history]" --group $*
	@touch $@
