# Python 3.11 to 3.13. Choose another interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
OLDEST := .venv-oldest
PYTEST := pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: run test test-oldest lint install

run: $(INSTALLED)
	$(BIN)/defcvr train $(ARGS)

test: $(INSTALLED)
	$(BIN)/$(PYTEST) $(ARGS)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/$(PYTEST) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The lowest version of each dependency that pyproject.toml allows. Some have no wheels for 3.13.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct \
		--requirements pyproject.toml --extra test --editable .
	touch $@
