PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready

# Without their dependencies, which would replace torch or add a torchvision that does not fit it.
THIRD_PARTY := lightly==1.6.0 pytorch-optimizer==4.1.0 torch-optimi==0.3.3 torchao==0.18.0

FRAMEWORKS := jax==0.10.2 ml_dtypes==0.7.0 paddlepaddle==3.3.1 triton==3.9.0

.PHONY: run test lint third-party frameworks gpu-check

run: $(READY)
	$(BIN)/harness run $(ARGS)

test: $(READY)
	$(BIN)/pytest -n auto $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

third-party: $(READY)
	$(BIN)/pip install --quiet --no-deps $(THIRD_PARTY)

frameworks: $(READY)
	$(BIN)/pip install --quiet $(FRAMEWORKS)

# With the machine's own torch if that sees a GPU, since it fits the driver; else with .venv.
GPU_PYTHON ?= $(shell $(PYTHON) -c "import pydantic, pytest, rich, ruamel.yaml, safetensors, tabulate, torch, typer, xdist; \
	assert torch.cuda.is_available()" 2>/dev/null && echo $(PYTHON) || echo $(BIN)/python)
# Each worker takes about 1 GB of the GPU's memory for itself.
GPU_WORKERS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count(), 8))")

gpu-check:
	$(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(MAKE) $(READY))
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m harness run --device cuda --require cuda \
		-n $(GPU_WORKERS) --out reports/gpu --record reports/gpu/recording $(ARGS)

# torch goes in first and alone, so that the package's open range finds it and fetches no other build.
$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
