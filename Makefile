PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

SGLANG := .venv-sglang

.PHONY: verify test test-sglang lint format

verify: $(READY)
	$(BIN)/hybridcheck verify
	$(BIN)/hybridcheck fuzz --seed 0 --schedules 100

test: $(READY)
	$(BIN)/pytest -n auto -m "not sglang"

test-sglang: $(READY) $(SGLANG)/ready
	SGLANG_PYTHON=$(CURDIR)/$(SGLANG)/bin/python $(BIN)/pytest -n auto --dist loadgroup -m sglang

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

# SGLang's own pins ask for CUDA builds, which its cache classes do not need.
$(SGLANG)/ready: tests/sglang/requirements.txt tests/sglang/no-deps.txt
	$(PYTHON) -m venv $(SGLANG)
	$(SGLANG)/bin/pip install --quiet --requirement tests/sglang/requirements.txt
	$(SGLANG)/bin/pip install --quiet --no-deps --requirement tests/sglang/no-deps.txt
	touch $@
