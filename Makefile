PYTHON ?= python3
BIN := .venv/bin
# Before anything that needs it, so that no other package picks the version.
TORCH := torch==2.13.0
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10
OLD_STACK := accelerate==0.27.2 transformers==4.40.2 peft==0.10.0
# For `make trainers`. Each list gets an environment of its own.
PINS_examples := accelerate==1.16.0 datasets==5.2.0 evaluate==0.4.6 transformers==5.27.1 trl==1.20.0
# run_clm_no_trainer.py uses a name that accelerate 1.0 removed.
PINS_no-trainer := accelerate==0.34.2 datasets==5.2.0 transformers==5.27.1
PINS_axolotl := axolotl==0.19.0
PINS_llamafactory := llamafactory==0.9.5
# PyPI's torchvision needs the torch that it was built with.
PINS_diffusers := torch==2.14.1 torchvision==0.29.1 datasets==5.2.0 diffusers==0.43.0 tensorboard
TRAINERS := $(foreach name,examples no-trainer axolotl llamafactory,.venv-$(name)/has-trainer)
# For `make test-gpu`, which installs nothing. A GPU machine may lack only these of our dependencies.
DEVICE ?= cuda
GPU_WORKERS ?= 8
GPU_PYTHON_VERSION ?= 3.12
GPU_PLATFORMS ?= manylinux2014_x86_64 manylinux_2_28_x86_64
WHEELS := build/wheels

export SAFELAUNCH_TEST_OLD_PYTHON := $(CURDIR)/.venv-old/bin/python

.PHONY: demo test test-all test-fast test-gpu gpu-wheels soak trainers lint bench

demo: .venv/has-demo
	$(BIN)/python demo/story.py

test: .venv/has-test .venv-old/has-old-stack
	$(PYTEST) $(addprefix --deselect=,$(shell grep ^tests/ tests/extended.txt))

test-all: .venv/has-test .venv-old/has-old-stack
	$(PYTEST)

test-fast: .venv/has-test
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal tests/unit --ignore tests/unit/memory/test_watchdog.py

test-gpu: export SAFELAUNCH_TEST_DEVICE := $(DEVICE)
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/build/site$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	rm -rf build/site
	for wheel in $(wildcard $(WHEELS)/*.whl); do $(PYTHON) -m zipfile -e $$wheel build/site || exit; done
	@$(PYTHON) -c 'import cgroupspy, hjson, msgspec' || { echo 'run `make gpu-wheels` where there is a network, and bring $(WHEELS)'; exit 1; }
	@$(PYTHON) -c 'import torch; torch.ones(1, device="$(DEVICE)")' || { echo 'torch finds no GPU; DEVICE=cpu runs the checks without one'; exit 1; }
	$(PYTHON) -m pytest --numprocesses $(GPU_WORKERS) --dist worksteal --durations 10 --verbose -ra tests/gpu

gpu-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) cgroupspy hjson
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $(WHEELS) \
		--python-version $(GPU_PYTHON_VERSION) $(addprefix --platform=,$(GPU_PLATFORMS)) msgspec

soak: .venv/has-test
	$(BIN)/python -m tests.soak

trainers: .venv/has-test $(TRAINERS) .venv-diffusers/has-trainer .venv-llamafactory/runs-without-cuda
	$(BIN)/pytest --durations 0 tests/trainers

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-test
	$(BIN)/python -m benchmarks

.PRECIOUS: %/has-torch
%/has-torch:
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(TORCH)
	touch $@

.venv/has-demo .venv/has-test .venv/has-lint: .venv/has-%: pyproject.toml .venv/has-torch
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv-old/has-old-stack: pyproject.toml .venv-old/has-torch
	.venv-old/bin/pip install --quiet $(OLD_STACK) --editable .
	touch $@

$(TRAINERS): .venv-%/has-trainer: pyproject.toml .venv-%/has-torch
	$(@D)/bin/pip install --quiet $(TORCH) $(PINS_$*) --editable .
	touch $@

.venv-diffusers/has-trainer: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PINS_diffusers) --editable .
	touch $@

# Their compiled parts need a CUDA build of torch, and training on text uses neither.
.venv-llamafactory/runs-without-cuda: .venv-llamafactory/has-trainer
	$(@D)/bin/pip uninstall --quiet --yes torchvision
	rm -f $(@D)/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@
