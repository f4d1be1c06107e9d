PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RUNTIMES := .venv/.runtimes
LOWEST := .venv-lowest/.installed
# uv unpacks each package once for all the environments, and compiles none: Python does, for the modules that it imports.
INSTALL := $(BIN)/uv pip install --quiet
EXTRAS := dev,c,corruptions,detect,gguf,hf,lightning,ray
PARALLEL := --numprocesses 2 --dist worksteal
# The quick tests that touch a dependency's edge: readers, stored files, other libraries' models, tracing and exports.
AT_AN_EDGE := tests/artifact tests/callbacks tests/cli tests/data tests/detection tests/libraries tests/released \
	tests/report tests/structure tests/study tests/training tests/quantization tests/targets/test_files.py tests/test_devices.py

.PHONY: install demo docs lint scoreboard test test-full test-slow test-install test-lowest test-realdata

# Many tests start a process, and without cached bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
test test-slow test-install test-lowest test-realdata: export OMP_NUM_THREADS = 1

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) --python .venv --constraint constraints.txt --editable ".[$(EXTRAS),docs]"
	touch $@

# The runtimes of phones and boards, and their converters: over a GB.
$(RUNTIMES): $(INSTALLED)
	$(INSTALL) --python .venv --constraint constraints.txt --editable ".[$(EXTRAS),executorch,litert,openvino,tflite-micro]"
	touch $@

# The lowest version of each dependency that pyproject.toml allows.
$(LOWEST): $(INSTALLED)
	$(PYTHON) -m venv --without-pip .venv-lowest
	grep -oE '"[a-z][a-z0-9-]*>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > .venv-lowest/lowest.txt
	$(INSTALL) --python .venv-lowest --constraint .venv-lowest/lowest.txt --editable ".[$(EXTRAS)]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/prunelab demo

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check src tests benchmarks tools
	$(BIN)/ruff format --check src tests benchmarks tools
	$(BIN)/mypy
	$(BIN)/lint-imports

# ROWS and SEEDS choose a part, and FLAGS may hold --validation or --again. See docs/measurements.md.
scoreboard: $(INSTALLED)
	$(BIN)/python -m benchmarks.scoreboard $(ROWS) $(if $(SEEDS),--seeds $(SEEDS)) $(FLAGS)

test: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL)

# The other two wait for downloads or keep only one core busy, so they run beside the slow tests.
test-full: $(INSTALLED)
	$(MAKE) --jobs 2 test-slow test-install test-lowest

# Ultralytics patches PyTorch, NumPy and Pillow, so its tests get processes of their own.
test-slow: $(RUNTIMES)
	$(BIN)/pytest $(PARALLEL) -m slow --ignore tests/detection
	$(BIN)/pytest $(PARALLEL) -m slow tests/detection

test-install: $(INSTALLED)
	tests/install.sh

test-lowest: $(LOWEST)
	.venv-lowest/bin/pytest $(PARALLEL) $(AT_AN_EDGE)

test-realdata: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) -m realdata
