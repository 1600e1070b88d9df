# VENV=.venv has TransformerLens 4; VENV=.venv-hooked has 3.9, with HookedTransformer.
VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# Where Colab installs the project from. After changing it, run `make address`.
REPOSITORY = https://example.org/lens-binding.git

.PHONY: demo test test-slow test-hooked tutorials address bench lint

demo: $(VENV)/installed
	$(BIN)/lens-binding run circuits

test: $(VENV)/installed
	$(PYTEST) -m "not (slow or hub)"

# Checking every signature's types and shapes would add half to these tests' time.
test-slow: $(VENV)/installed
	$(PYTEST) -m "slow or hub" -k "$(ONLY)" --override-ini addopts=-ra

test-hooked:
	$(MAKE) test test-slow VENV=.venv-hooked ONLY="hooked or hub"

tutorials: export LENS_BINDING_STORE_GB = 0
tutorials: .venv/installed .venv-hooked/installed
	.venv/bin/pytest --nbmake --durations 0 tutorials --ignore tutorials/circuits.ipynb
	.venv-hooked/bin/pytest --nbmake --durations 0 tutorials/circuits.ipynb

bench: .venv/installed
	.venv/bin/python benchmarks/suite.py $(PARTS)

address:
	perl -pi -e 's|(REPOSITORY = \\").*(\\")|$$1$(subst @,\@,$(REPOSITORY))$$2|' tutorials/*.ipynb

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: PACKAGES = transformer-lens==4.5.0 --editable '.[dev,bench]'
.venv-hooked/installed: PACKAGES = transformer-lens==3.9.0 --editable '.[dev,hooked]'

%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$(INSTALL) torch
	$(INSTALL) $(PACKAGES)
	touch $@
