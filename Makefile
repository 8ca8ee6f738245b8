BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
TP_SIZE ?= $(if $(filter 0,$(GPUS)),2,$(GPUS))
GATE ?= --all
OLDEST_TRITON := .venv/triton-3.6
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
GPU_PYTHON ?= 3.12
GPU_PROCESSOR ?= x86_64
# The tests start hundreds of processes, and without bytecode each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: arm slow-tests real-images fuzz request-scaling stop-each-process families-under-faults overlapped-speculation kill-ranks grpo bad-disks real-embeddings setup run test check lint pytest compile-gate compile-gate-oldest parity launch-report gpu-wheels gpu-check gpu-tune

setup: .venv/installed

.venv/installed: pyproject.toml
	python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

run: setup
	$(BIN)/tp-engine convert --model_dir $(MODEL) --output_dir out/checkpoint --tp_size $(TP_SIZE)
	$(BIN)/tp-engine generate --model out/checkpoint --prompt 'What is the capital of France?' --temperature 0 --max_new_tokens 64
	$(BIN)/tp-engine dataset --tokenizer out/checkpoint --output out/dataset.json token-norm-dist \
		--num-requests 16 --input-mean 64 --input-stdev 8 --output-mean 32 --output-stdev 4
	$(BIN)/tp-engine bench --model out/checkpoint --dataset out/dataset.json

test: lint pytest

# The tests that start no ranks and compile no kernels.
QUICK_TESTS := $(addprefix tests/,chat frontend/test_replicas.py frontend/test_requests.py models planner/test_plans.py scheduler spec_decode \
	structured_output text cli/test_flags.py engine/test_step_loop.py engine/test_recovery_policy.py)

check: lint
	$(BIN)/pytest -q -n 2 --dist loadfile $(QUICK_TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: setup
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m 'not slow' $(ARGS)

slow-tests: setup
	$(BIN)/pytest -q -m slow

compile-gate: compile-gate-oldest
	$(BIN)/python -m tests.kernels.compile_gate $(GATE)

compile-gate-oldest: setup $(OLDEST_TRITON)
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python -m tests.kernels.compile_gate $(GATE)

$(OLDEST_TRITON): | setup
	$(BIN)/pip install --quiet --no-deps --target $@ 'triton==3.6.*'

fuzz: setup
	$(BIN)/python -m tests.manual.fuzz_server $(ARGS)

request-scaling: setup
	$(BIN)/python -m tests.manual.request_scaling $(ARGS)

launch-report: setup
	$(BIN)/python -m tests.kernels.launch_report $(ARGS)

parity: setup
	$(BIN)/python -m tests.gpu_check.matrix $(ARGS)

stop-each-process: setup
	$(BIN)/python -m tests.manual.stop_each_process $(ARGS)

families-under-faults: setup
	$(BIN)/python -m tests.manual.families_under_faults $(ARGS)

overlapped-speculation: setup
	$(BIN)/python -m tests.manual.overlapped_speculation

kill-ranks: setup
	$(BIN)/python -m tests.manual.kill_ranks $(ARGS)

real-images: setup
	$(BIN)/python -m tests.manual.real_images $(ARGS)

real-embeddings: setup
	$(BIN)/python -m tests.manual.real_embeddings

arm: setup
	$(BIN)/python -m tests.manual.arm $(ARGS)

grpo: setup
	$(BIN)/python -m tests.manual.grpo $(ARGS)

bad-disks: setup
	$(BIN)/python -m tests.manual.bad_disks

# These three install nothing in .venv: the GPU machine may have no network. See docs/first-gpu.md.
gpu-wheels:
	$(PYTHON) tests/gpu_check/environment.py fetch $(GPU_PYTHON) $(GPU_PROCESSOR) $(ARGS)

gpu-check:
	$(PYTHON) tests/gpu_check/environment.py run tests.gpu_check $(ARGS)

gpu-tune:
	$(PYTHON) tests/gpu_check/environment.py run tests.gpu_tune $(ARGS)
