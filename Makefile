PYTHON ?= python3
JOBS ?= 2
# A folder for the reports of `verify` and `verify-gpu`, and a Mooncake trace for `bench`. Both are optional.
REPORTS ?=
TRACE ?=
# A clone of LightLLM with its history, for `test-lightllm` and `bench`. Nothing here downloads one.
LIGHTLLM_REPO ?=
BIN := .venv/bin
READY := .venv/ready
KERNEL_TESTS := tests/test_kernels.py tests/test_model_kernels.py tests/test_batches.py

# The engines' packages for a CPU. `hybridcheck init` gives a user's workflow the same lists.
LISTS := harness/hybridcheck/commands/templates/requirements
SGLANG := .venv-sglang
VLLM := .venv-vllm
LMCACHE := .venv-lmcache
UCM := .venv-ucm
UCM_SGLANG := .venv-ucm-sglang
# UCM's wheels are for Python 3.12 only. The variable chooses it where pyenv is in use.
PYTHON312 ?= PYENV_VERSION=3.12 python3.12
# The one on the PATH, or else conda-forge's build, which micromamba installs.
LLAMA := .venv-llama/bin/llama-server
LLAMA_SERVER ?= $(or $(shell command -v llama-server),$(CURDIR)/$(LLAMA))

.PHONY: verify test test-cuda-model test-lightllm test-sglang test-vllm test-releases test-lmcache test-ucm test-ucm-store test-ucm-sglang test-llama soak findings faults regressions verify-gpu bench lint lint-workflows format

verify: $(READY)
	$(BIN)/hybridcheck verify --jobs $(JOBS) $(REPORTS:%=--junit %/cases.xml) $(REPORTS:%=--html %/cases.html)
	$(BIN)/hybridcheck fuzz --jobs $(JOBS) --seed 0 --schedules 24 $(REPORTS:%=--html %/search.html)

# The first command fails without a GPU.
verify-gpu: $(READY)
	$(BIN)/hybridcheck verify --device cuda $(REPORTS:%=--junit %/cases.xml) $(REPORTS:%=--html %/cases.html)
	$(BIN)/hybridcheck fuzz --device cuda --seed 0 --schedules 100 $(REPORTS:%=--html %/witness.html)
	$(BIN)/hybridcheck fuzz --device cuda --seed 0 --schedules 100 --model real $(REPORTS:%=--html %/real.html)
	$(BIN)/pytest tests/test_real_shapes.py $(KERNEL_TESTS)

bench: $(READY)
	$(BIN)/python benchmarks/speed.py $(TRACE)
	$(BIN)/python benchmarks/check_speed.py $(LIGHTLLM_REPO:%=--lightllm %)
	$(BIN)/python benchmarks/make_speed.py

test: $(READY)
	$(BIN)/pytest -n auto --dist worksteal -m "not (soak or cuda_model or lightllm or sglang or vllm or releases or lmcache or ucm or ucm_sglang or llama)"

# On a CPU. docs/gpu.md says what the model does and does not show.
test-cuda-model: $(READY)
	PYTHONPATH=tests $(BIN)/pytest -p cuda_model.installed -n auto --dist worksteal tests/cuda_model $(KERNEL_TESTS)

test-lightllm: $(READY)
	LIGHTLLM_REPO='$(abspath $(LIGHTLLM_REPO))' $(BIN)/pytest -n auto -m lightllm

test-sglang: $(READY) $(SGLANG)/ready
	SGLANG_PYTHON=$(CURDIR)/$(SGLANG)/bin/python $(BIN)/pytest -n auto --dist loadgroup -m "sglang and not soak"

test-vllm: $(READY) $(VLLM)/ready
	VLLM_PYTHON=$(CURDIR)/$(VLLM)/bin/python $(BIN)/pytest -n auto --dist loadgroup -m "vllm and not soak"

# The three newest releases of each engine, whichever those are today.
test-releases: $(READY) $(SGLANG)/ready $(VLLM)/ready
	SGLANG_PYTHON=$(CURDIR)/$(SGLANG)/bin/python VLLM_PYTHON=$(CURDIR)/$(VLLM)/bin/python $(BIN)/pytest -n auto --dist loadgroup -m releases

test-lmcache: $(READY) $(LMCACHE)/ready
	LMCACHE_PYTHON=$(CURDIR)/$(LMCACHE)/bin/python $(BIN)/pytest -n auto -m lmcache

test-ucm: test-ucm-store test-ucm-sglang

test-ucm-store: $(READY) $(UCM)/ready
	UCM_PYTHON=$(CURDIR)/$(UCM)/bin/python $(BIN)/pytest -n auto --dist loadgroup -m ucm

test-ucm-sglang: $(READY) $(UCM_SGLANG)/ready
	UCM_SGLANG_PYTHON=$(CURDIR)/$(UCM_SGLANG)/bin/python $(BIN)/pytest -n auto -m ucm_sglang

test-llama: $(READY) $(LLAMA_SERVER)
	LLAMA_SERVER=$(LLAMA_SERVER) $(BIN)/pytest -n auto -m llama

# The long searches: the scorecard, and the tests of `make test`, `test-sglang` and `test-vllm` at full length.
soak: $(READY) $(SGLANG)/ready $(VLLM)/ready
	SGLANG_PYTHON=$(CURDIR)/$(SGLANG)/bin/python VLLM_PYTHON=$(CURDIR)/$(VLLM)/bin/python $(BIN)/pytest -n auto --dist worksteal -m "soak and not lightllm"

findings: $(READY)
	$(BIN)/python tools/write_findings.py

faults: $(READY)
	$(BIN)/hybridcheck faults --seed 1 --schedules 300 --no-baselines --jobs $(JOBS)

regressions: $(READY) $(SGLANG)/ready $(VLLM)/ready
	$(BIN)/python benchmarks/regressions.py
	$(BIN)/python benchmarks/regressions.py --set-aside

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

lint-workflows: .venv-actionlint/bin/actionlint
	$< .github/workflows/*.yml

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(READY): pyproject.toml constraints.txt
	@echo 'Building .venv. It has torch, so the first time takes a few minutes.'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,lightllm]'
	touch $@

# SGLang's own pins ask for CUDA builds, which its cache classes do not need.
$(SGLANG)/ready: $(LISTS)/sglang.txt $(LISTS)/sglang-no-deps.txt tests/sglang/release.txt
	$(PYTHON) -m venv $(SGLANG)
	$(SGLANG)/bin/pip install --quiet --requirement $(LISTS)/sglang.txt
	$(SGLANG)/bin/pip install --quiet --no-deps --requirement $(LISTS)/sglang-no-deps.txt --requirement tests/sglang/release.txt
	touch $@

# So do vLLM's.
$(VLLM)/ready: $(LISTS)/vllm.txt $(LISTS)/vllm-no-deps.txt tests/vllm/release.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --requirement $(LISTS)/vllm.txt
	$(VLLM)/bin/pip install --quiet --no-deps --requirement $(LISTS)/vllm-no-deps.txt --requirement tests/vllm/release.txt
	touch $@

$(UCM)/ready: tests/ucm/requirements.txt
	$(PYTHON312) -m venv $(UCM)
	$(UCM)/bin/pip install --quiet --requirement tests/ucm/requirements.txt
	touch $@

$(UCM_SGLANG)/ready: $(LISTS)/sglang.txt $(LISTS)/sglang-no-deps.txt $(LISTS)/ucm.txt tests/ucm/release.txt
	$(PYTHON312) -m venv $(UCM_SGLANG)
	$(UCM_SGLANG)/bin/pip install --quiet --requirement $(LISTS)/sglang.txt --requirement $(LISTS)/ucm.txt
	$(UCM_SGLANG)/bin/pip install --quiet --no-deps --requirement $(LISTS)/sglang-no-deps.txt --requirement tests/ucm/release.txt
	touch $@

$(LMCACHE)/ready: $(LISTS)/vllm.txt $(LISTS)/vllm-no-deps.txt $(LISTS)/lmcache.txt tests/lmcache/release.txt
	$(PYTHON) -m venv $(LMCACHE)
	$(LMCACHE)/bin/pip install --quiet --requirement $(LISTS)/vllm.txt --requirement $(LISTS)/lmcache.txt
	$(LMCACHE)/bin/pip install --quiet --no-deps --requirement $(LISTS)/vllm-no-deps.txt --requirement tests/lmcache/release.txt
	touch $@

$(CURDIR)/$(LLAMA):
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-llama --channel conda-forge 'llama.cpp=9222=cpu*'

.venv-actionlint/bin/actionlint:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-actionlint --channel conda-forge actionlint
