PYTHON ?= python3
# Installed first and named in every later install, so that pip never swaps in another build.
TORCH := torch==2.13.0
SOURCES := pyproject.toml CMakeLists.txt $(shell find src/native -type f) \
           $(shell find src/relive -type d -not -name __pycache__)
BIN := .venv/bin
HOSTS := .venv-agilerl/relive.stamp .venv-ding/relive.stamp
BUILD = --no-build-isolation --no-deps -C build-dir=$(1)/kernel -C cmake.define.RELIVE_WERROR=ON

.DELETE_ON_ERROR:
.PHONY: install test test-hosts lint demo bench bench-hosts clean

install: .venv/relive.stamp

test: lint
	$(BIN)/pytest

test-hosts: $(HOSTS)
	.venv-agilerl/bin/pytest --confcutdir=tests/hosts tests/hosts/test_agilerl.py
	.venv-ding/bin/pytest --confcutdir=tests/hosts tests/hosts/test_ding.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/python examples/dqn_cartpole.py

bench: .venv-bench/relive.stamp $(if $(SUITES),,bench-hosts)
	.venv-bench/bin/python -m benchmarks $(SUITES)

bench-hosts: $(HOSTS)
	.venv-agilerl/bin/python -m benchmarks.agilerl_adapter
	.venv-ding/bin/python -m benchmarks.ding_adapter

clean:
	rm -rf .venv .venv-* build

define create_environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/pip install --quiet $(TORCH) -r $<
	touch $@
endef

.venv/packages.stamp: requirements-dev.txt
	$(create_environment)

.venv-bench/packages.stamp: benchmarks/requirements.txt requirements-dev.txt
	$(create_environment)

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
