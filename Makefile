PYTHON ?= python3
# Installed first and named in every later install, so that pip never swaps in another build.
TORCH := torch==2.13.0
SOURCES := pyproject.toml CMakeLists.txt $(shell find src/native -type f) \
           $(shell find src/relive -type d -not -name __pycache__)
BIN := .venv/bin

.PHONY: install test lint demo bench clean

install: .venv/relive.stamp

test: lint
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/python examples/dqn_cartpole.py

bench: .venv-bench/relive.stamp
	.venv-bench/bin/python -m benchmarks $(SUITES)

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

%/relive.stamp: %/packages.stamp $(SOURCES)
	PATH="$(CURDIR)/$*/bin:$$PATH" $*/bin/pip install --quiet --no-build-isolation --no-deps -e . \
		-C build-dir=$*/kernel -C cmake.define.RELIVE_WERROR=ON
	touch $@
