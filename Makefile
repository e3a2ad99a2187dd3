PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile -c constraints.txt
# Modules are compiled as they are first imported. Unless that is kept, each new process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE
BUILT_FROM := constraints.txt pyproject.toml setup.py $(wildcard moezoo/kernels/csrc/* moezoo/kernels/*.px[di] moezoo/kernels/*.pyx)
# Idle OpenMP threads must sleep: the test workers share the cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

demo: .venv/installed
	$(BIN)/moezoo generate ibm-granite/granite-3.1-1b-a400m-instruct --quantize int8 \
	    --prompt "Why is the sky blue? Answer in two sentences."

serve: .venv/installed
	$(BIN)/moezoo serve ibm-granite/granite-3.1-1b-a400m-instruct --quantize int8

test: .venv/installed-dev
	$(PYTEST)

# The slower combinations, trained Granite, the server as a process, packaging and the sanitizers.
test-extended: .venv/installed-dev
	$(BIN)/pytest --extended -m extended

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILT_FROM) | $(BIN)/python
	@echo "Installing into .venv and compiling the kernels, which takes a few minutes." >&2
	$(INSTALL) -e ".[serve]"
	@touch $@

.venv/installed-dev: $(BUILT_FROM) | $(BIN)/python
	@echo "Installing into .venv and compiling the kernels, which takes a few minutes." >&2
	$(INSTALL) -e ".[dev]"
	@touch $@ .venv/installed

.PHONY: demo serve test test-extended lint
