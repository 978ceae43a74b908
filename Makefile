PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo docs test test-cpu test-strict test-gpu test-install test-oldest test-nemo-gym lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would do this on one core. A few packages hold files that are not meant to compile.
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing|benchmarks)/' .venv/lib src || true
	touch $@

# Flags go in ARGS: make demo ARGS="--seed 1"
demo: install
	$(BIN)/burnish train arithmetic $(ARGS)

docs: install
	$(BIN)/python -m scripts.surface
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

test: test-cpu test-strict

test-cpu: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/gpu $(ARGS)

# The GPU's tests with no GPU: on a strict stand-in, with every Triton kernel interpreted.
test-strict: install
	$(BIN)/pytest -p strict_cuda.plugin --numprocesses 2 --dist worksteal tests/gpu $(ARGS)

# In an environment that has a CUDA build of torch: make test-gpu BIN=/path/to/its/bin
test-gpu: $(if $(filter .venv/bin,$(BIN)),install)
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	$(BIN)/pytest tests/test_gpu.py $(ARGS)
	$(BIN)/python -m benchmarks math-step --steps 3

test-install:
	PYTHON=$(PYTHON) scripts/try-install

# A torch that PYTHON already has is used in place of the oldest, whose usual build brings gigabytes of CUDA.
test-oldest:
	PYTHON=$(PYTHON) scripts/try-oldest

# Installs NeMo Gym outside the checkout, with GYM_PYTHON (3.13.14 or newer), and runs it cut off from the network.
test-nemo-gym: install
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.safetensors'
	tests/nemo_gym/with_gym.sh $(BIN)/pytest tests/nemo_gym/check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
