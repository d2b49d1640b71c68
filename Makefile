PYTHON ?= python3
VENV ?= .venv
QEXPORT_ENGINES ?= .engines
export QEXPORT_ENGINES
BIN := $(VENV)/bin
OLDEST := $(QEXPORT_ENGINES)/verl
BRIDGE := $(QEXPORT_ENGINES)/bridge
ON_OLDEST_VLLM := QEXPORT_VLLM_PYTHON="$(OLDEST)/bin/python"
SIMULATOR := $(abspath $(VENV))/simulator
NO_GPU := $(BIN)/python -c 'import sys, torch; sys.exit(torch.cuda.is_available())'
on_gpu = if $(NO_GPU); then set -- --simulate-gpu; export PYTHONPATH="$(SIMULATOR)"; fi; \
	$(BIN)/pytest "$$@" -q -rs -m 'gpu and $(1)'
on_bridge = [ ! -f "$(BRIDGE)/.installed" ] || \
	"$(BRIDGE)/venv/bin/python" -m pytest -q -m '$(1)' @tests/stacks/bridge.txt

.PHONY: setup demo rl test engines test-engines oldest test-oldest test-verl test-slow test-stacks
.PHONY: test-families bridge test-bridge soak lint bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/verl verl==0.9.1
	touch $@

demo: setup
	$(BIN)/python examples/quickstart.py

RESUME = $(if $(filter --overwrite,$(ARGS)),,--resume)
rl: setup
	$(BIN)/python examples/grpo.py $(RESUME) $(ARGS)

.PHONY: rl-vllm rl-compare rl-megatron
rl-vllm: setup
	@if $(NO_GPU); then \
		tests/support/engines/install-vllm "$(QEXPORT_ENGINES)/vllm"; \
	fi

# Called again, it goes on where it stopped.
RUNS ?= runs/compare
SEEDS ?= 0
grpo = $(BIN)/python examples/grpo.py --engine vllm --serve $(RESUME) --seed $$seed $(ARGS)
rl-compare: rl-vllm
	set -e; for seed in $(SEEDS); do \
		$(grpo) --out $(RUNS)/bf16-$$seed --recipe none; \
		$(grpo) --out $(RUNS)/only-rollouts-$$seed --rollouts-only; \
		$(grpo) --out $(RUNS)/qat-$$seed; \
	done
	$(BIN)/python examples/compare.py $(RUNS)/*/ --plot $(RUNS)/comparison.png

rl-megatron: rl-vllm
	$(BIN)/torchrun --nproc-per-node 2 examples/grpo_megatron.py --engine vllm --serve \
		--out runs/grpo-megatron $(ARGS)

test: setup
	$(BIN)/pytest -m 'not engine and not verl and not gpu and not slow'

# The list of families is held to vLLM's registry only where `make engines` has installed it.
test-families: setup
	$(BIN)/pytest -q -rs tests/families $(ARGS)

# Without a GPU, the simulator runs on the Triton and the CUDA headers in $(SIMULATOR).
.PHONY: simulator test-gpu gpu-check gpu-wheels
simulator: setup
	@if $(NO_GPU); then $(MAKE) --no-print-directory $(SIMULATOR)/.installed; fi

$(SIMULATOR)/.installed: tests/support/cuda/requirements.txt
	rm -rf $(SIMULATOR)
	$(BIN)/pip install --quiet --no-deps --target $(SIMULATOR) --requirement $<
	touch $@

test-gpu: simulator
	$(call on_gpu,not slow) $(ARGS)

# Installs nothing if $(PYTHON) has what it needs, or has torch and what `make gpu-wheels` gathered.
gpu-check:
	@python=$(PYTHON); needs="torch $(if $(wildcard .wheels/*.whl),,modelopt transformers pytest)"; \
	if ! $$python -c 'import importlib.util as u, sys; exit(not all(map(u.find_spec, sys.argv[1:])))' \
		$$needs; then $(MAKE) --no-print-directory simulator || exit; python=$(BIN)/python; fi; \
	$$python -m benchmarks.gpu_check $(ARGS)

gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_check --gather

# Exit code 77 means that this CPU cannot run an engine; its tests then skip with that reason.
engines: setup
	@if $(NO_GPU); then \
		printf '%s\n' vllm sglang | xargs -P 2 -I {} sh -c \
			'tests/support/engines/install-{} "$(QEXPORT_ENGINES)/{}" || [ $$? = 77 ]'; \
	fi

test-engines: engines
	$(BIN)/pytest -m 'engine and not slow' -rs

# verl with its vLLM 0.24, torch 2.11, Transformers 5.9 and ModelOpt 0.44.
oldest: setup
	tests/support/engines/install-verl "$(OLDEST)" || [ $$? = 77 ]
	[ ! -f "$(OLDEST)/.installed" ] || tests/support/verl/install-megatron "$(OLDEST)"

test-oldest: oldest
	if [ -f "$(OLDEST)/.installed" ]; then \
		"$(OLDEST)/bin/python" -m pytest -q @tests/stacks/core.txt && \
		$(ON_OLDEST_VLLM) $(BIN)/pytest -q @tests/stacks/vllm.txt; \
	fi
	$(BIN)/pytest -q -rs tests/integrations/test_verl*.py -m 'verl and not slow'

test-verl: oldest
	$(BIN)/pytest -s -rs tests/integrations/test_verl*.py -m verl

# Megatron-Core 0.21, Megatron-Bridge 0.8 and Transformer Engine. They need Python 3.12.
bridge:
	tests/support/engines/install-bridge "$(BRIDGE)" || [ $$? = 77 ]

test-bridge: bridge
	$(call on_bridge,not slow)

test-slow: engines oldest bridge simulator
	$(call on_bridge,slow)
	$(BIN)/pytest -m 'slow and not verl and not gpu' -rs --ignore tests/soak
	$(call on_gpu,slow)
	$(ON_OLDEST_VLLM) $(BIN)/pytest -m engine -k vllm -rs --ignore tests/soak

# SOAK_SEED and SOAK_UPDATES may be set.
soak: engines
	$(BIN)/pytest -q -s -rs tests/soak -m slow $(ARGS)

test-stacks:
	$(PYTHON) tests/stacks/run.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks.export_speed
