PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready

# Without their dependencies, which would replace torch or add a torchvision that does not fit it.
THIRD_PARTY := lightly==1.6.0 pytorch-optimizer==4.1.0 torch-optimi==0.3.3 torchao==0.18.0

.PHONY: run test lint third-party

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

# torch goes in first and alone, so that the package's open range finds it and fetches no other build.
$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
