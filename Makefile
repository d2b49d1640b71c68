PYTHON ?= python3
VENV ?= .venv
QEXPORT_ENGINES ?= .engines
BIN := $(VENV)/bin

.PHONY: setup demo rl test engines test-engines lint bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/verl verl==0.9.1
	touch $@

demo: setup
	$(BIN)/python examples/quickstart.py

rl: setup
	$(BIN)/python examples/grpo.py

test: setup
	$(BIN)/pytest -m 'not engine'

# Exit code 77 means that this CPU cannot run an engine; its tests then skip with that reason.
engines: setup
	@if $(BIN)/python -c 'import sys, torch; sys.exit(torch.cuda.is_available())'; then \
		printf '%s\n' vllm sglang | xargs -P 2 -I {} sh -c \
			'tests/support/engines/install-{} "$(QEXPORT_ENGINES)/{}" || [ $$? = 77 ]'; \
	fi

test-engines: engines
	QEXPORT_ENGINES="$(QEXPORT_ENGINES)" $(BIN)/pytest -m engine -rs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks.export_speed
