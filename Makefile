PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
OLDEST_TESTS ?= $(addprefix tests/,checkpoint execute gradients ir lower optim params plan program \
	tensors trace transforms test_optimizer.py test_outcome.py test_scaling.py test_averaging.py \
	released/test_checkpoints.py distributed/test_layouts.py)
NEWEST ?= .venv-newest
NEWEST_TESTS ?= $(OLDEST_TESTS) $(addprefix tests/,distributed verification test_torch_private.py)
AARCH64 ?= .venv-aarch64
AARCH64_TESTS ?= $(addprefix tests/,tensors/test_watch.py \
	lower/llvm/test_machines.py::test_aarch64_kernels_match_the_torch_back_end \
	lower/llvm/test_threads_and_forks.py::test_the_thread_count_may_change_between_steps)
# The part of `make test-host-route` that CI runs.
ROUTE_CI_TESTS := $(addprefix tests/,test_outcome.py test_scaling.py gradients/test_windows.py \
	gradients/test_in_backward.py transforms/test_accumulate.py transforms/matrix/test_muon.py)
PTX_TESTS ?= $(addprefix tests/lower/triton/test_,simulator.py scalars.py results.py)

# Compiling every installed file takes longer than installing it, so leave that to the first import.
INSTALL := -m pip install --quiet --no-compile
CORE_EXTRAS := expecttest omegaconf pytest pytest-xdist scikit-learn tqdm
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-variants test-quick test-ranks test-ptx test-host-route test-host-route-ci \
	test-gpu test-slow test-oldest test-newest test-aarch64 lint docs generated bench clean

demo: .venv/has-demo
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m "not slow and not variant" $(ARGS)

# The cases of the costliest tests that `make test` leaves out.
test-variants: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m variant $(ARGS)

test-quick: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup --quick $(ARGS)

# The slow tests that run on several processes.
test-ranks: .venv/has-test
	$(BIN)/python -m pytest -q -m slow tests/distributed tests/integrations tests/verification $(ARGS)

# The GPU kernels as Triton compiles them, on a simulator. It needs a C compiler.
test-ptx: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 --ptx $(PTX_TESTS) $(ARGS)

# The route that a step takes on CUDA, over the CPU's kernels. A hidden wait fails its test.
test-host-route: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup --host-route $(ARGS)

test-host-route-ci: .venv/has-test
	$(BIN)/python -m pytest -q --host-route --quick $(ROUTE_CI_TESTS)

test-gpu: .venv/has-test
	$(BIN)/python -m pytest -q --device cuda $(ARGS)

test-slow: .venv/has-test
	$(BIN)/python -m pytest -q -m slow $(ARGS)

# The oldest versions that the package admits, in a venv of their own.
# Triton 3.6 spills 8 bytes in AdamW's kernel, which is a matter of speed and not of results.
# torch 2.11 cannot run the forward pass of the sequence-parallel test model, and its own Adagrad,
# which is a reference, fails after add_param_group.
test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python -m pytest -q -n 2 --dist loadgroup $(OLDEST_TESTS) \
		--deselect tests/lower/triton/test_compiled.py::test_nothing_spills \
		-k "not tensor_parallel and not ((added_later or stay_alike) and Adagrad)" $(ARGS)

# The newest torch, Triton, numpy and llvmlite that pip offers today, in a venv of their own.
test-newest: | $(NEWEST)/bin/python
	$(NEWEST)/bin/python $(INSTALL) --upgrade --editable . torch numpy llvmlite $(CORE_EXTRAS)
	$(NEWEST)/bin/python -c "import torch; print('torch', torch.__version__)"
	$(NEWEST)/bin/python -m pytest -q -n 2 --dist loadgroup $(NEWEST_TESTS) $(ARGS)

# AArch64's own Python, torch and llvmlite, emulated. It needs Debian's apt, and qemu-user.
test-aarch64: $(AARCH64)/ready
	PYTHONPATH=src $(AARCH64)/python -m pytest -q $(AARCH64_TESTS) $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

# A broken link or a page that is in no menu fails it.
docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

# What follows from the signatures and the docstrings: the editors' stubs, and the reference.
generated: .venv/has-test
	$(BIN)/python -m tests.recipe.stubs
	$(BIN)/python -m tests.manual.reference

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-oldest .venv-newest .venv-aarch64 build dist site

# One stamp for each extra, so that a target installs only what it needs.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(OLDEST)/ready: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python $(INSTALL) --constraint constraints-oldest.txt --editable . $(CORE_EXTRAS)
	@touch $@

$(AARCH64)/ready: tests/aarch64.sh constraints.txt
	PYTHON=$(PYTHON) tests/aarch64.sh $(AARCH64)
	@touch $@

$(NEWEST)/bin/python:
	$(PYTHON) -m venv $(NEWEST)

$(BIN)/python:
	$(PYTHON) -m venv .venv
