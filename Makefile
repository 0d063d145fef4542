PYTHON ?= python3
VENV ?= .venv
WHEEL_PYTHON ?= python3.15
CORE_RULES := O1 O2 O4 O5 O6 O7 O8 O12 S2
BIN := $(VENV)/bin
# Without bytecode every process that the tests start would compile the host again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-wheel lint soak bench

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Winch compiles each guest five times faster than the default compiler, which one test uses.
test: $(VENV)/.installed
	PERDURE_COMPILER=winch $(BIN)/python -m pytest -n auto --dist loadgroup -ra $(ARGS)

# Installs the wheel on the Python that users have, and runs the README's transcript and the core rules there.
test-wheel: export PERDURE_COMPILER = winch
test-wheel: $(VENV)/.installed
	rm -rf build/wheel
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python --out-dir build/wheel
	$(WHEEL_PYTHON) -m venv build/wheel/venv
	$(BIN)/uv pip install --quiet --compile-bytecode --python build/wheel/venv build/wheel/*.whl
	build/wheel/venv/bin/python -m pytest -q --basetemp build/wheel/tmp 'tests/test_docs.py::test_examples[README.md]'
	build/wheel/venv/bin/perdure conformance $(CORE_RULES:%=--rule %)

soak: export PERDURE_COMPILER = winch
soak: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet atheris
	$(BIN)/python -m perdure_conformance.campaign
	$(BIN)/python -m pytest --soak -m soak
	$(BIN)/perdure conformance --evict
	$(BIN)/python tests/fuzz.py
	cd tests && $(abspath $(BIN))/python -m support.mutations

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/bindings
	$(BIN)/componentize-py -d wit -w agent bindings build/bindings
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/peers/compare.py $(ARGS)
