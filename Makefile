PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
TORCH = torch==2.13.0
BIN = $(VENV)/bin
COMMA = ,

.PHONY: demo test test-extras wheel lint bench

demo: $(VENV)/.with-base
	$(BIN)/torchrl-ext train ppo/cartpole

# The simulated NPU changes torch for good, so its tests get processes of their own.
test: $(VENV)/.with-dev
	$(BIN)/pytest -q -n 2
	$(BIN)/pytest -q -n 2 --simulated-npu test/accelerators

# Two environments, because Newton and mjlab need different versions of MuJoCo.
test-extras: extras/envpool,newton,ray extras/gymnax,mjlab

extras/%:
	$(MAKE) VENV=$(VENV)-$(lastword $(subst $(COMMA), ,$*)) EXTRAS=$* tested-extras

tested-extras: $(VENV)/.with-base
	$(BIN)/pip install -q $(TORCH) -e ".[mujoco,$(EXTRAS)]" hypothesis psutil pytest
	$(BIN)/pytest -q --extras $(EXTRAS) test/envs test/cluster

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.with-bench
	$(BIN)/python benchmarks/speed.py --device $(DEVICE) --out docs/speed.json

# torch goes first and alone, so that no other package chooses a different build.
$(VENV)/.with-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

$(VENV)/.with-%: $(VENV)/.with-base
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@
