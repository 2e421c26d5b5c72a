PYTHON ?= python3
VENV ?= .venv
# PyTorch's build: cpu, auto (to suit the GPU's driver), cu126 and so on. Empty leaves it to pip.
TORCH ?= cpu
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt

.PHONY: demo test lint test-newest test-oldest

demo: $(VENV)/.core
	$(BIN)/wormbench demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The built wheel, with no extras and the newest release of every dependency.
test-newest:
	$(PYTHON) -m venv --clear $(VENV)-newest
	$(VENV)-newest/bin/pip install . pytest
	$(VENV)-newest/bin/pytest tests/test_official.py tests/test_demo.py

# The built wheel, with the oldest release of each dependency that pyproject.toml allows.
test-oldest:
	$(PYTHON) -m venv --clear $(VENV)-oldest
	$(VENV)-oldest/bin/python tests/helpers/oldest_constraints.py >$(VENV)-oldest/constraints.txt
	$(VENV)-oldest/bin/pip install --constraint $(VENV)-oldest/constraints.txt ".[docker]" pytest openpyxl
	$(VENV)-oldest/bin/pytest tests/test_official.py tests/test_demo.py tests/test_dependencies.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "wormbench needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# Where the small build cannot be reached, pip's own choice will do. No other build is ever swapped.
$(VENV)/.torch-$(TORCH): constraints.txt | $(BIN)/pip
ifneq ($(TORCH),)
	$(INSTALL) uv
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt \
		--torch-backend $(TORCH) $(if $(filter cpu,$(TORCH)),,--reinstall-package torch) torch \
		|| test $(TORCH) = cpu
endif
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/.torch-$(TORCH)
	$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/.core
