PYTHON ?= python3
# Installed first and named in every later install, so that pip never swaps in another build.
TORCH := torch==2.13.0
SOURCES := pyproject.toml CMakeLists.txt $(shell find src/native -type f) \
           $(shell find src/relive -type d -not -name __pycache__)
BIN := .venv/bin
LINT := .venv-lint/bin
HOSTS := .venv-agilerl/relive.stamp .venv-ding/relive.stamp
BUILD = --no-build-isolation --no-deps -C build-dir=$(1)/kernel -C cmake.define.RELIVE_WERROR=ON

.DELETE_ON_ERROR:
.PHONY: install host-packages quick test test-hosts test-learning test-inductor test-memory test-races
.PHONY: test-memory-quick test-pretend-cuda test-pretend-cuda-quick test-gpu cross-compile test-windows test-arm
.PHONY: lint types format docs demo bench bench-hosts clean

install: .venv/relive.stamp

host-packages: $(HOSTS:relive.stamp=packages.stamp)

# For use while editing. `make test` runs these too, and the slow ones.
quick: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m "not slow" \
	  tests/core tests/samplers tests/views tests/checkpoints

test: lint types docs
	$(BIN)/pytest --numprocesses=2 --dist=worksteal
	$(BIN)/pytest tests/on_ray

# The tests that put tensors on a device, but for tests/lockstep, which the two targets name apart.
DEVICE_TESTS := tests/cuda/test_streams.py tests/cuda/test_waits_and_memory.py \
                $(shell grep -rl --include='test_*.py' --exclude-dir=cuda --exclude-dir=lockstep DEVICE tests)

test-pretend-cuda: PRETEND_TESTS := $(DEVICE_TESTS) tests/lockstep
test-pretend-cuda-quick: PRETEND_TESTS := $(addprefix tests/,cuda/test_streams.py cuda/test_waits_and_memory.py \
                                            storage/test_transfers.py storage/test_device.py lockstep/test_never_waits.py)
test-pretend-cuda test-pretend-cuda-quick: install
	PYTHONPATH=tests $(BIN)/pytest -p support.pretend_cuda -o cache_dir=.venv/pretend-cache \
	  -m "not slow and not needs_gradients" -k "not jax and not compiles and not copy_in_another_process" \
	  tests/cuda/test_pretence.py $(PRETEND_TESTS)

# GPU_PYTHON may name an interpreter that has relive and benchmarks/requirements.txt, with CUDA builds.
GPU_PYTHON ?= .venv-bench/bin/python
test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
test-gpu:
	nvidia-smi --list-gpus
	$(if $(filter .venv-bench/%,$(GPU_PYTHON)),$(MAKE) .venv-bench/cuda.stamp)
	$(GPU_PYTHON) -c "import jax, torch; print(torch.cuda.get_device_name(), jax.devices('cuda'))"
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest --numprocesses=auto --maxprocesses=14 --dist=worksteal \
	  tests/cuda/test_graphs.py tests/lockstep $(DEVICE_TESTS)
	$(GPU_PYTHON) -m benchmarks devices lockstep_torch lockstep_jax

test-hosts: test-host-agilerl test-host-ding

test-host-%: .venv-%/relive.stamp
	.venv-$*/bin/pytest --confcutdir=tests/hosts -o cache_dir=.venv-$*/cache tests/hosts/test_$*.py

test-learning: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal tests/learning

test-inductor: install
	COMPILE_BACKEND=inductor $(BIN)/pytest tests/lockstep/test_never_waits.py -k compiles

cross-compile test-windows test-arm: install
	$(MAKE) --no-print-directory --jobs=2 --file=tests/platforms/Makefile $@

# Python itself isn't built with the sanitizers, so their runtime is loaded ahead of it.
PRELOAD = LD_PRELOAD="$(shell $(CXX) -print-file-name=$(1)) $(shell $(CXX) -print-file-name=libstdc++.so)"
KERNEL_TESTS := $(addprefix tests/,core/test_kernel.py core/test_machine.py core/test_buffer.py \
                  core/test_fast_path.py core/test_fast_sample.py core/test_blocks.py samplers views processes \
                  storage/test_frames.py storage/test_shared_vectors.py storage/test_ragged.py \
                  archive checkpoints/test_saves_against_the_model.py checkpoints/test_damaged_folders.py)

test-memory-quick: KERNEL_TESTS := -m "not slow" $(addprefix tests/,core/test_kernel.py core/test_machine.py \
                                     core/test_fast_path.py core/test_fast_sample.py core/test_blocks.py \
                                     samplers/test_sources.py storage/test_ragged.py)
test-memory test-memory-quick: .venv-address/relive.stamp
	$(call PRELOAD,libasan.so) ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	  .venv-address/bin/python -m pytest --capture=sys $(KERNEL_TESTS) \
	  -k "not what_the_system_has_given"  # that one reads the resident size, which the sanitizer inflates

test-races: .venv-thread/relive.stamp
	$(call PRELOAD,libtsan.so) TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 \
	  .venv-thread/bin/python -m pytest --capture=sys \
	  $(addprefix tests/processes/,test_threads.py test_pacing.py test_large_copies.py) \
	  -k "not users_limit"  # that one counts threads, and the sanitizer starts one of its own

# The frameworks are not installed for this, so mypy leaves out the adapters. `make types` checks all.
lint: .venv-lint/packages.stamp
	$(LINT)/ruff check .
	$(LINT)/ruff format --check .
	$(LINT)/mypy --cache-dir=.venv-lint/cache --exclude=integrations --follow-imports=silent \
	  --ignore-missing-imports --no-warn-return-any --no-warn-unused-ignores
	PYTHONPATH=src $(LINT)/lint-imports
	$(LINT)/clang-format --dry-run --Werror $(filter %pp,$(SOURCES))

types: .venv/packages.stamp
	$(BIN)/mypy

format: .venv-lint/packages.stamp
	$(LINT)/ruff check --fix-only --quiet .
	$(LINT)/ruff format .
	$(LINT)/clang-format -i $(filter %pp,$(SOURCES))

docs: install
	$(BIN)/mkdocs build --strict

# The kernel is built while the packages are installed.
demo:
	@$(MAKE) --no-print-directory --jobs=2 .venv-demo/relive.stamp
	.venv-demo/bin/python examples/dqn_cartpole.py

bench: .venv-bench/relive.stamp $(if $(SUITES),,bench-hosts)
	.venv-bench/bin/python -m benchmarks $(SUITES)

bench-hosts: $(HOSTS)
	.venv-agilerl/bin/python -m benchmarks.agilerl_adapter
	.venv-ding/bin/python -m benchmarks.ding_adapter

clean:
	rm -rf .venv .venv-* build site

define create_environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/pip install --quiet $(TORCH) -r $<
	touch $@
endef

# gymnax would downgrade Gymnasium, and Flax bring forty packages, of which the example needs none.
# SBX asks for Flax too.
.venv/packages.stamp: requirements-dev.txt requirements-lint.txt
	$(create_environment)
	$(@D)/bin/pip install --quiet --no-deps flax==0.12.8 gymnax==1.1.0 sbx-rl==0.28.0

.venv-lint/packages.stamp: requirements-lint.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

.venv-demo/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

# Most of their modules are never imported, so none is compiled ahead.
.venv-demo/packages.stamp: .venv-demo/pyvenv.cfg
	$(@D)/bin/pip install --quiet --no-compile $(TORCH)
	$(@D)/bin/pip install --quiet --no-compile $(TORCH) gymnasium matplotlib tqdm
	touch $@

.venv-demo/wheel.stamp: .venv-demo/pyvenv.cfg $(SOURCES) $(shell find src/relive -name '*.py')
	rm -rf $(@D)/wheel
	$(@D)/bin/pip wheel --quiet --no-deps --wheel-dir $(@D)/wheel .
	touch $@

.venv-demo/relive.stamp: .venv-demo/wheel.stamp .venv-demo/packages.stamp
	$(@D)/bin/pip install --quiet --no-deps --force-reinstall $(@D)/wheel/*.whl
	touch $@

.venv-bench/packages.stamp: benchmarks/requirements.txt requirements-dev.txt
	$(create_environment)

.venv-bench/cuda.stamp: .venv-bench/relive.stamp
	$(@D)/bin/pip install --quiet $(TORCH) "jax[cuda13]==0.10.2"
	touch $@

.venv-agilerl/packages.stamp: tests/hosts/requirements-agilerl.txt
	$(create_environment)

# DI-engine's own requirements conflict with torch's, so they are listed by hand.
.venv-ding/packages.stamp: tests/hosts/requirements-ding.txt
	$(create_environment)
	$(@D)/bin/pip install --quiet --no-deps DI-engine==0.5.3

# The hosts get a wheel, as users would: built against NumPy 2, and run on 1.26 too.
.venv/wheel.stamp: .venv/relive.stamp $(shell find src/relive -name '*.py')
	rm -rf .venv/wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip wheel --quiet $(call BUILD,.venv) --wheel-dir .venv/wheel .
	touch $@

$(HOSTS): %/relive.stamp: %/packages.stamp .venv/wheel.stamp
	$*/bin/pip install --quiet --no-deps --force-reinstall .venv/wheel/*.whl
	touch $@

.venv/relive.stamp .venv-bench/relive.stamp: %/relive.stamp: %/packages.stamp $(SOURCES)
	PATH="$(CURDIR)/$*/bin:$$PATH" $*/bin/pip install --quiet $(call BUILD,$*) -e .
	touch $@

# These two borrow the development environment's packages, and have a kernel of their own.
SITE = "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')"
.venv-address/relive.stamp: SANITIZE := address,undefined
.venv-thread/relive.stamp: SANITIZE := thread
.venv-address/relive.stamp .venv-thread/relive.stamp: .venv/relive.stamp $(shell find src/relive -name '*.py')
	$(PYTHON) -m venv --without-pip $(@D)
	echo $(call SITE,.venv) > $(call SITE,$(@D))/development.pth
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet $(call BUILD,$(@D)) --upgrade \
	  -C cmake.define.RELIVE_SANITIZE=$(SANITIZE) -C cmake.build-type=RelWithDebInfo \
	  -C install.strip=false --target $(call SITE,$(@D)) .
	touch $@
