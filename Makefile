PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
BIN = $(VENV)/bin
CUDA_VENV = $(VENV)-cuda-$(subst torch==,,$(CUDA_TORCH))

# With an older Python, pip would only say that it finds no torch. Any Python can run this line.
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	"torchrl_ext needs Python 3.11 or later, and $(PYTHON) is " + sys.version.split()[0] + \
	". Install a newer one and name it, as in: make $(or $(MAKECMDGOALS),demo) PYTHON=python3.12")'

.PHONY: demo check test test-cuda test-compilers test-extras test-ray test-mjlab test-wheel test-hardware extras lint docs bench

demo: $(VENV)/.with-base
	$(BIN)/torchrl-ext train ppo/cartpole

# For use while working. Kernels are kept from one call to the next.
check: lint
	TORCHRL_EXT_CACHE=$(abspath $(VENV))/kernels $(BIN)/pytest -q -n 2 -m "not slow" \
		--ignore test/envs --ignore test/accelerators

# The simulated NPU changes torch for good, so its tests get processes of their own.
test: $(VENV)/.with-dev
	$(BIN)/pytest -q -n 2 --dist worksteal
	$(BIN)/pytest -q -n 2 --simulated-npu -m "simulated or also_simulated" test/accelerators

# A real CUDA build of torch with no GPU, on the stand-in of test/support/cuda. Linux on x86-64 only.
test-cuda: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m pytest -q -m "not simulated" test/accelerators
	$(CUDA_VENV)/bin/python benchmarks/hardware.py --quick --minutes 30 --only algorithms \
		--out $(CUDA_VENV)/report.json

# The kernels as clang++ builds them, for Arm and for macOS. `.ci/packages` has what this needs.
# The searches over shapes run once more, where compiler and processor both differ from `make test`.
KERNEL_TESTS = $(addprefix test/fusion/backends/cpp/test_,ops.py tiling.py vectorization.py)
FIXED_CASES = -m "not slow and not hypothesis"
test-compilers: $(VENV)/.with-dev $(VENV)/.with-zig
	$(BIN)/pytest -q -m "not slow" --arm "clang++ --target=aarch64-linux-gnu" $(KERNEL_TESTS)
	$(BIN)/pytest -q $(FIXED_CASES) --arm aarch64-linux-gnu-g++ $(KERNEL_TESTS)
	CXX=clang++ $(BIN)/pytest -q $(FIXED_CASES) test/fusion/backends/cpp
	$(BIN)/pytest -q --extras zig test/fusion/backends/cpp/test_macos.py

# Every card of this machine. It is also a plain script, for a Python that you have set up yourself.
test-hardware: $(VENV)/.with-dev
	$(BIN)/python benchmarks/hardware.py $(ARGS)

# Two environments, because Newton and mjlab need different versions of MuJoCo.
# Gymnasium-Robotics needs the older one too.
test-extras:
	$(MAKE) -j2 --output-sync test-ray test-mjlab

test-ray:
	$(MAKE) extras VENV=$(VENV)-ray EXTRAS=envpool,newton,ray
	$(VENV)-ray/bin/pytest -q --extras ray test/cluster

test-mjlab:
	$(MAKE) extras VENV=$(VENV)-mjlab EXTRAS=gymnax,minari,mjlab,third-party

extras: $(VENV)/.with-base
	$(BIN)/pip install -q $(TORCH) -e ".[mujoco,$(EXTRAS)]" hypothesis psutil pytest
	$(BIN)/pytest -q --extras $(EXTRAS) test/envs --ignore test/envs/compiled

test-wheel:
	@$(CHECK_PYTHON)
	PYTHON=$(PYTHON) TORCH=$(TORCH) BASE=$(abspath $(BASE)) .ci/wheel

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The pages are copied as they lie in the checkout, so that their links work in both places.
docs: $(VENV)/.with-dev
	$(BIN)/python docs/reference.py
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md LICENSE docs sota-implementations build/pages
	$(BIN)/zensical build --strict --clean

bench: $(VENV)/.with-bench
	$(BIN)/python benchmarks/speed.py --device $(DEVICE) --out docs/speed.json
	$(BIN)/python benchmarks/speed.py threads --device $(DEVICE) --out docs/speed.json

# torch goes first and alone, so that no other package chooses a different build.
$(VENV)/.with-base: pyproject.toml
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

$(CUDA_VENV)/.ready: $(VENV)/.with-dev test/support/cuda/install.py $(wildcard test/support/cuda/native/*)
	$(BIN)/python test/support/cuda/install.py $(CUDA_VENV) $(CUDA_TORCH)
	touch $@

$(VENV)/.with-%: $(VENV)/.with-base
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@
