PYTHON ?= python3
# Extra pip arguments for torch alone, such as your vendor's --index-url.
TORCH_PIP_ARGS ?=
# The files keep the order of tests/conftest.py, which puts the long ones first.
WORKERS ?= --numprocesses 2 --dist loadfile --no-loadscope-reorder
MINUTES ?= 8
BIN := .venv/bin

.PHONY: setup compile test test-full test-quick test-stops test-families test-real lint docs demo device-report

setup: .venv/.installed

.venv/.installed: pyproject.toml simulator/pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH_PIP_ARGS) torch==2.13.0
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps --editable simulator
	touch $@

# The tests start many interpreters, and each would compile the source again where PYTHONDONTWRITEBYTECODE is set.
compile: setup
	$(BIN)/python -m compileall -q src
	TORCH_SIM=sim $(BIN)/python -c 'import torch'  # builds the simulator, once

# A process has one kind of accelerator: first any real one, then the simulator.
# No test of the second pass uses hypothesis, whose plug-in takes seconds to read the source.
test: compile
	$(BIN)/python -m pytest $(WORKERS) -m "not exhaustive"
	TORCH_SIM=sim $(BIN)/python -m pytest $(WORKERS) -p no:hypothesispytest -m "accelerator and not exhaustive"

test-full: compile
	$(BIN)/python -m pytest $(WORKERS)
	TORCH_SIM=sim $(BIN)/python -m pytest $(WORKERS) -p no:hypothesispytest -m accelerator

test-quick: compile
	$(BIN)/python -m pytest $(WORKERS) -m "not slow and not exhaustive"

test-stops: setup
	$(BIN)/python tests/stress_stops.py 200

test-families: setup
	OMP_NUM_THREADS=1 $(BIN)/python tests/list_families.py > docs/models.md.partial
	mv docs/models.md.partial docs/models.md

test-real: setup
	$(BIN)/python tests/real_models.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@$(BIN)/tunefork audit $(filter-out %/_devices,$(sort $(wildcard src/tunefork/*.py src/tunefork/_[a-z]*)))

docs: setup
	$(BIN)/python docs/options.py > docs/options.md
	$(BIN)/python docs/stub.py > src/tunefork/__init__.pyi
	$(BIN)/python docs/keywords.py

demo: setup
	$(BIN)/python examples/demo.py

device-report: setup
	$(BIN)/python -m benchmarks.device_report --minutes $(MINUTES)
