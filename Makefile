PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RUNTIMES := .venv/.runtimes
EXTRAS := dev,docs,c,corruptions,hf,lightning,ray
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install demo docs lint test test-full test-slow test-install test-lowest test-realdata

# Many tests start a process, and without cached bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
test test-slow test-lowest test-realdata: export OMP_NUM_THREADS = 1

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

# The runtimes of phones and boards, and their converters: over a GB.
$(RUNTIMES): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS),executorch,litert,openvino,tflite-micro]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/prunelab demo

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check src tests benchmarks
	$(BIN)/ruff format --check src tests benchmarks
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(INSTALLED)
	$(PYTEST)

test-full: test-slow test-install test-lowest

test-slow: $(RUNTIMES)
	$(PYTEST) -m slow

test-install:
	tests/install.sh

test-lowest: $(INSTALLED)
	tests/lowest.sh

test-realdata: $(INSTALLED)
	$(PYTEST) -m realdata
