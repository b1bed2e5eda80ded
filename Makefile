PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test test-cluster lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[deepspeed,ray,wandb,s3,dev]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. Nothing can leave or outlive the namespace.
test-cluster: setup
	unshare --net --pid --mount-proc --fork --kill-child sh -c '"$$@"; exit' sh $(BIN)/pytest tests/cluster $(ARGS)
