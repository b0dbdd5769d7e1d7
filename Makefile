PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Modules are compiled when first imported, which is far quicker than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slice test-floors test-all gpu lint

demo: $(VENV)/.product
	$(BIN)/equishard train --mesh sequence=2 --zero 3 --chunk 64 --out runs/demo-$$(date +%Y%m%d-%H%M%S)

docs: $(VENV)/.development
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md docs examples papers build/pages
	$(BIN)/mkdocs build

test: $(VENV)/.development
	$(BIN)/python -m pytest -m "not slow" --numprocesses 2 --dist loadfile

test-slice: $(VENV)/.development
	$(BIN)/python -m pytest -m slow --slice "$$(git rev-parse 'HEAD^{tree}')" --numprocesses 2 --dist loadfile

test-floors: $(VENV)-floors/.installed
	$(VENV)-floors/bin/python -m pytest -m "not slow" --numprocesses 2 --dist loadfile \
		tests/torch tests/kernels tests/research/simulated_gpu

test-all: $(VENV)/.development test-floors
	$(BIN)/python -m pytest

# A PYTHON that has torch is used as it is, with no venv and no download.
gpu: HAS_TORCH = $(shell $(PYTHON) -c 'from importlib.util import find_spec; print("yes" if find_spec("torch") else "")')
gpu:
	$(if $(HAS_TORCH)$(wildcard $(VENV)/.development),,$(MAKE) $(VENV)/.development)
	$(if $(HAS_TORCH),$(PYTHON),$(BIN)/python) -m equishard.research.bench.gpu $(strip $(if $(FOLDER),--folder "$(FOLDER)") \
		$(if $(BUDGET),--budget $(BUDGET)) $(if $(RERUN),--rerun $(RERUN)) $(if $(TINY),--tiny) $(PARTS))

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p equishard
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "equishard needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch $@ $(VENV)/.product

$(VENV)-floors/.installed: pyproject.toml floors.txt
	$(PYTHON) -m venv $(VENV)-floors
	$(VENV)-floors/bin/python -m pip install --quiet --no-compile --constraint floors.txt \
		--editable '.[lora,equivalence]' triton expecttest pytest pytest-timeout pytest-xdist
	@touch $@
