PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: setup demo test lint docs constraints soak viewer bench accuracy

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null || { \
		echo "Python $(PYTHON_VERSION) is required, and '$(PYTHON)' is missing or another version: install it (uv python install $(PYTHON_VERSION), or python.org), or run make PYTHON=/path/to/python$(PYTHON_VERSION)." >&2; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null || { \
		echo "A C++ compiler is required to build pyjpegls, and '$(CXX)' is missing: install it (apt install g++, or dnf install gcc-c++)." >&2; exit 1; }
	@grep -qs '^version = $(PYTHON_VERSION)\.' .venv/pyvenv.cfg || $(PYTHON) -m venv --clear .venv
	$(PIP_INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

constraints:
	{ head -n 1 constraints.txt; $(BIN)/python -m pip freeze --exclude-editable; } > constraints.new
	mv constraints.new constraints.txt

demo: setup
	$(BIN)/python -m node demo $(if $(SERIES),--series "$(SERIES)")

# The tests start hundreds of processes, which would each compile the package where bytecode is not written on import.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q node
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/generate_reference.py

soak: .venv/installed-dev
	$(BIN)/python -m pytest --long -s tests/end_to_end/test_soak.py tests/service/test_state_machine.py

OHIF_VERSION := 3.14.1

build/ohif/installed-$(OHIF_VERSION):
	rm -rf build/ohif
	mkdir -p build/ohif
	cd build/ohif && npm pack --silent @ohif/app@$(OHIF_VERSION) && tar xzf ohif-app-$(OHIF_VERSION).tgz
	touch $@

viewer: .venv/installed-dev build/ohif/installed-$(OHIF_VERSION)
	$(BIN)/python -m pytest tests/end_to_end/check_ohif.py

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.performance $(ONLY)

accuracy: .venv/installed-dev
	$(BIN)/python -m benchmarks.accuracy $(ONLY)
