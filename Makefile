PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RUNTIMES := .venv/.runtimes

.PHONY: install demo test test-full test-realdata test-install test-lowest lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,c,corruptions,hf,lightning,ray]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/prunelab demo

# Many tests start a process, and without cached bytecode each would compile the package again.
test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The runtimes of phones and boards, and their converters: over a GB.
$(RUNTIMES): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,c,corruptions,hf,lightning,ray,executorch,litert,openvino,tflite-micro]"
	touch $@

test-full: $(RUNTIMES)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

test-realdata: $(INSTALLED)
	$(BIN)/pytest -m realdata

test-install: $(INSTALLED)
	tests/install.sh

test-lowest:
	tests/lowest.sh

lint: $(INSTALLED)
	$(BIN)/ruff check src tests benchmarks
	$(BIN)/ruff format --check src tests benchmarks
	$(BIN)/mypy
	$(BIN)/lint-imports
