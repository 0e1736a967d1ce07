PYTHON ?= python3
BIN := .venv/bin
# Tests are handed out one at a time, and tests/conftest.py puts the slow ones first.
PYTEST := $(BIN)/pytest -n 2 --dist load --maxschedchunk 1
PARALLEL := --jobs --keep-going --no-print-directory $(if $(filter output-sync,$(.FEATURES)),--output-sync)
MARKERS := not slow
INSTALL := $(BIN)/pip install --quiet --no-compile

# The CPU build is a third of the download, and all that a machine without an NVIDIA GPU can use.
ifeq ($(shell uname -sm)$(wildcard /dev/nvidia0),Linux x86_64)
TENSORFLOW ?= tensorflow-cpu
CUDA_BUILD := .venv-cuda
endif
TENSORFLOW ?= tensorflow
# Installing skips byte-compiling, so let Python keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-tensorflow test-jax check lint fuzz docs bench

demo: .venv/installed
	$(BIN)/tpu-training demo

test: .venv/installed-dev
	$(MAKE) $(PARALLEL) test-tensorflow test-jax

test-slow: .venv/installed-dev $(CUDA_BUILD) .venv-gcsfs
	$(MAKE) $(PARALLEL) test-tensorflow test-jax MARKERS=slow

# The same checks as `make lint test test-slow`, with one pytest start-up for each engine.
check: .venv/installed-dev $(CUDA_BUILD) .venv-gcsfs
	$(MAKE) $(PARALLEL) lint test-tensorflow test-jax MARKERS="slow or not slow"

# `nice` leaves a whole core to JAX's single worker, which would otherwise finish last.
test-tensorflow: .venv/installed-dev
	KERAS_BACKEND=tensorflow TPU_TRAINING_CUDA_BUILD=$(abspath $(CUDA_BUILD)) nice -n 3 $(PYTEST) -m "$(MARKERS)"

# One worker, so that each program is traced and compiled once.
test-jax: .venv/installed-dev
	KERAS_BACKEND=jax $(PYTEST) -n 1 -m "($(MARKERS)) and ((engine and not slow) or (slow and jax_too))"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npx --yes oxlint@1 --deny-warnings tpu_training/reports/review_page

fuzz: .venv/installed-dev
	$(PYTEST) tests/test_fuzz.py --hypothesis-profile fuzz

docs: .venv/installed
	$(BIN)/python docs/make_configuration.py > docs/configuration.md

bench: .venv/installed .venv-peers/installed
	PEER_PYTHON=.venv-peers/bin/python $(BIN)/python benchmarks/speed.py $(STAGES)

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[$(TENSORFLOW)]"
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[$(TENSORFLOW),dev]"
	touch $@

# The CUDA build lists its GPU kernels without a GPU, so a test can check that every operation has one.
.venv-cuda: | .venv/installed
	$(INSTALL) --no-deps --target $@ \
		tensorflow==$$($(BIN)/python -c "from importlib.metadata import version; print(version('$(TENSORFLOW)'))")

# The oldest release that setup.py allows, for tests/test_gcs.py.
.venv-gcsfs: | .venv/installed
	$(INSTALL) --no-deps --target $@ gcsfs==2024.12.0 fsspec==2024.12.0

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet torch torchvision timm pytorch-metric-learning faiss-cpu scipy
	touch $@
