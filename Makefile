PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready

# Without their dependencies, which would replace torch or add a torchvision that does not fit it.
THIRD_PARTY := lightly==1.6.0 pytorch-optimizer==4.1.0 torch-optimi==0.3.3 torchao==0.18.0 \
	liger-kernel==0.8.7 fla-core==0.6.2 einops==0.8.2

FRAMEWORKS := jax==0.10.2 ml_dtypes==0.7.0 paddlepaddle==3.3.1 triton==3.9.0

.PHONY: docs run run-all test test-fast lint third-party frameworks gpu-check bench-detection bench-opinfo bench-scan bench-speed

FAMILIES := $(patsubst %,cases/%.yaml,stack unstack weight_norm adam lars)
DEPTH ?= quick

# A first look: the whole registry takes several times as long.
run: $(READY)
	$(BIN)/harness run $(FAMILIES) cases/ops/activations.yaml cases/ops/norms.yaml $(ARGS)

run-all: $(READY)
	$(BIN)/harness run $(ARGS)

test: $(READY)
ifeq ($(DEPTH),quick)
	$(BIN)/pytest -n auto tests @tests/slow.txt $(ARGS)
	$(BIN)/pytest -n auto cases --harness-depth quick $(ARGS)
else
	$(BIN)/pytest -n auto --harness-depth $(DEPTH) $(ARGS)
endif
	HARNESS_REPORT=reports/latest $(BIN)/pytest tests/reports/test_red.py

# These start no child process, and run only small checks.
FAST := $(addprefix tests/,spec inputs numerics references optim api verdict/test_bias.py oracle/test_bound.py \
	oracle/test_reference_findings.py subjects/test_guards.py reports/test_reports.py reports/test_tolerances.py \
	checks/test_checks.py checks/test_output_names.py checks/test_protocols.py)

test-fast: $(READY)
	$(BIN)/pytest -n auto $(FAST) $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

third-party: $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps $(THIRD_PARTY)

bench-detection: $(READY)
	$(BIN)/python benchmarks/detection/run.py $(ARGS)

bench-opinfo: $(READY)
	$(BIN)/python benchmarks/opinfo.py $(ARGS)

bench-scan: $(READY)
	$(BIN)/python benchmarks/scan.py $(ARGS)

bench-speed: $(READY)
	$(BIN)/python benchmarks/speed/run.py $(ARGS)

frameworks: $(READY)
	$(BIN)/pip install --quiet --no-compile $(FRAMEWORKS)

# The machine's own torch fits its driver, so that is taken if it sees a GPU.
USABLE := import pydantic, rich, ruamel.yaml, safetensors, tabulate, torch, typer, xdist, yaml; assert torch.cuda.is_available()
GPU_PYTHON ?= $(shell $(PYTHON) -c "$(USABLE)" 2>/dev/null && echo $(PYTHON) || echo $(BIN)/python)
GPU_DEVICE ?= cuda
# The samples are small, so the cores set the time. Each worker also takes some of the GPU's memory.
GPU_EFFORT ?= $(shell $(PYTHON) -c "import os; n = len(os.sched_getaffinity(0)); print('-n', min(n, 16), '--depth quick' * (n < 12))")

gpu-check:
	@python=$(GPU_PYTHON); set -ex; \
	if [ $$python = $(BIN)/python ]; then $(MAKE) $(READY); fi; \
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $$python -m harness run $(GPU_EFFORT) \
		--device $(GPU_DEVICE) --require $(GPU_DEVICE) --out reports/gpu --record reports/gpu/recording $(ARGS)

# torch goes in first and alone, so that the package's open range finds it and fetches no other build.
$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
