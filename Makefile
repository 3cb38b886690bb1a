PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in two sentences why the sky is blue.
BIN := $(VENV)/bin
# uv takes a fraction of pip's time, but does not read pip's settings.
INSTALL ?= $(BIN)/uv pip install --python $(BIN)/python --reinstall-package tomlm
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard core/kernels/cpu/src/*)

# Most installed modules are never imported, so each is compiled to bytecode at its first import.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-reference test-full

run: $(VENV)/.installed
	$(BIN)/compile-and-run --prompt "$(PROMPT)"

test: $(VENV)/.installed-test
	$(BIN)/pytest -n auto

lint: $(VENV)/.installed-lint $(VENV)/.installed-test $(VENV)/.installed-reference
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The test processes already fill the cores.
test-reference: $(VENV)/.installed-test $(VENV)/.installed-reference
	TOMLM_THREADS=1 $(BIN)/pytest -n auto -m "reference and not full"

test-full: $(VENV)/.installed-test $(VENV)/.installed-reference $(VENV)/.built-all
	$(BIN)/pytest -n auto -m "full and not cuda"

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install uv

# What the commands need, with the kernels for this CPU alone.
$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.built-all: $(VENV)/.installed
	TOMLM_BUILDS=all $(INSTALL) --editable .
	@touch $@

# An extra's packages alone, so that the kernels are not built again.
$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/pip install --requirement $@.txt
	@touch $@
