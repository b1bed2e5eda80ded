PYTHON ?= python3
DATA ?= data
BIN := .venv/bin
export TEST_READERS ?= $(CURDIR)/.venv/readers
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BESIDE := $(BIN)/python -m pip install --quiet --no-deps --no-compile --target
ISOLATED := unshare --net --pid --mount-proc --fork --kill-child sh -c '"$$@"; exit' sh

# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup readers demo test test-slow test-thorough test-cluster soak lint public-files bench sweep age ray-recovery nodes gpu-sim gpu-check docs

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[deepspeed,ray,wandb,trackio,tensorboard,s3,dev]'
	touch $@

# The other programs that tests give exports to, and the oldest libraries that we allow. Each has a folder of its own.
# Later builds of llama.cpp leave out the converter.
readers: $(TEST_READERS)/.installed

$(TEST_READERS)/.installed: tests/floors.txt | setup
	rm -rf $(addprefix $(@D)/,floors transformers4 mistral gguf llama.cpp)
	$(BESIDE) $(@D)/floors --requirement tests/floors.txt
	$(BESIDE) $(@D)/transformers4 transformers==4.57.6 'tokenizers==0.22.*' 'huggingface-hub==0.36.*'
	$(BESIDE) $(@D)/mistral 'mistral-common>=1.11.7,<2' pydantic-extra-types pycountry tiktoken
	$(BESIDE) $(@D)/gguf gguf==0.19.0
	micromamba create -y -q -p $(@D)/llama.cpp -c conda-forge 'llama.cpp=8646=cpu*'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

# Downloads the benchmarks' public files into DATA, unless they are there.
public-files: setup
	$(BIN)/python benchmarks/public_files.py $(DATA)

bench: public-files
	$(BIN)/python benchmarks/versus_trl.py $(DATA) $(ARGS)

# 1,000 kills over the combinations of features.
soak: setup
	PYTHONPATH=. $(BIN)/python benchmarks/soak.py $(ARGS)

# Every storage call of a short run, harmed in turn; and what a restart costs as a run grows old. Their tables go to stderr.
sweep: setup
	PYTHONPATH=. $(BIN)/python benchmarks/storage_sweep.py $(ARGS) > /dev/null

age: setup
	PYTHONPATH=. $(BIN)/python benchmarks/age.py > /dev/null

# Needs root and iproute2, as test-cluster does.
ray-recovery: setup
	PYTHONPATH=. $(ISOLATED) $(BIN)/python benchmarks/ray_recovery.py

# Likewise, and MinIO. ARGS is losses or scale.
nodes: setup
	PYTHONPATH=. $(ISOLATED) $(BIN)/python benchmarks/nodes.py $(ARGS)

# Training steps on fake CUDA tensors. It needs g++ and a CPU build of torch.
gpu-sim: setup
	PYTHONPATH=benchmarks:. $(BIN)/python -m gpu_sim $(ARGS)

# It installs nothing, so that it runs with no network, in whatever environment the machine has.
# PART=2 runs one of its three parts.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check $(addprefix --part=,$(PART)) $(ARGS)

# Rewrites the tables of docs/config.md, docs/models.md and docs/from-trl.md.
docs: setup
	$(BIN)/python -m tests.config.manual

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not slow and not thorough"

# What is slow by nature: compiling, simulating, downloading, waiting for timeouts, and starting many ranks or commands.
test-slow: setup
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m "slow and not thorough"

# The further cases that CI leaves out, with the rest of the combinations of features.
test-thorough: setup
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m thorough

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. Nothing can leave or outlive the namespace.
# Most Slurm tests use the installed version, and the rest the 24.11 of tests/cluster/unpack-slurm.sh, if it is there.
# SLURM=24.11 or SLURM=installed runs them all on one, and ARGS="-m thorough" runs those that CI leaves out.
test-cluster: setup
	TEST_SLURM=$(SLURM) $(ISOLATED) $(BIN)/pytest tests/cluster -m "not thorough" $(ARGS)
