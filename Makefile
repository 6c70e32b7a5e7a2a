PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: verify test lint format

verify: $(READY)
	$(BIN)/hybridcheck verify
	$(BIN)/hybridcheck fuzz --seed 0 --schedules 100

test: $(READY)
	$(BIN)/pytest -n auto

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,lightllm]'
	touch $@
