PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install -q -c constraints.txt
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
LOWER_BOUNDS := $(shell sed -nE 's/^ *"(transformers|transformer-lens|pandas)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
# `make lean` installs Lean 4 and bubblewrap here. Those already on the PATH come first.
export PATH := $(PATH):$(CURDIR)/.lean/bin:$(CURDIR)/.lean/sandbox/bin

.PHONY: demo test test-fast test-oldest gpu coverage lint docs lean constraints

demo: $(VENV)/installed
	$(BIN)/spectral-lens demo

test: $(VENV)/installed-dev
	$(PYTEST)

test-fast: $(VENV)/installed-dev
	$(PYTEST) -m "not slow and not downloads"

coverage: $(VENV)/installed-dev
	$(PYTEST) --cov --cov-report=term --cov-report=html

# The older hub has no pytest plugin, but the newer one's entry point is still visible.
test-oldest: $(VENV)/installed-oldest
	PYTHONPATH=$(abspath $(VENV))/oldest $(PYTEST) -p no:huggingface_hub \
		tests/model tests/engine tests/test_lens.py tests/data tests/storage tests/release

# Needs CUDA, and downloads no model. PEER may name a Python that has spectral-trust.
gpu: $(VENV)/installed-dev
	$(BIN)/pytest tests/engine/test_cuda.py
	$(BIN)/python -m experiments.benchmarks.device $(if $(PEER),--peer $(PEER))
	$(BIN)/python -m experiments.tables

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

lean:
	command -v lean || micromamba create -q -y -p $(CURDIR)/.lean -c conda-forge lean4
	command -v bwrap || micromamba create -q -y -p $(CURDIR)/.lean/sandbox -c conda-forge bubblewrap

constraints: $(VENV)/installed-dev
	sed -i '/^[^#]/d' constraints.txt
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip | sed 's/+.*//' >> constraints.txt

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --upgrade pip
	$(INSTALL) -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) -e ".[dev]"
	touch $@

# The lower bounds of pyproject.toml, and what only they need, in a directory that shadows the rest.
$(VENV)/installed-oldest: $(VENV)/installed-dev
	rm -rf $(VENV)/oldest
	$(BIN)/pip install -q --no-deps --target $(VENV)/oldest $(LOWER_BOUNDS) \
		"huggingface-hub==1.33.*" "tokenizers==0.22.*" better-abc httpx pytz
	touch $@
