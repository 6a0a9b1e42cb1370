# The kernel for other systems, built here by Zig's compiler, and their tests under an emulator.
# The root's Makefile calls this. It needs micromamba, and Debian's packages that CONTRIBUTING.md names.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
OUT := $(CURDIR)/build/platforms
ZIG := $(OUT)/zig/ziglang/zig
PIP := .venv/bin/pip install --quiet --no-warn-conflicts --only-binary=:all: --no-compile --python-version 3.12
NANOBIND := $(shell .venv/bin/python -c 'import nanobind; print(nanobind.__path__[0])')
NATIVE := $(shell find src/native -name '*.?pp')
PLATFORM := src/native/platform
# pip reads conditions on the system as they hold here. So torch, and what needs it, come without
# their dependencies, which are named instead.
FOR_TORCH := filelock fsspec jinja2 networkx sympy typing-extensions importlib-metadata orjson pyvers
OVER_TORCH := stable-baselines3 tensordict
PACKAGES := ale-py gymnasium-robotics h5py hypothesis jax matplotlib minari minigrid mujoco==3.11.0 \
            pandas psutil pyarrow pytest pytest-xdist scipy tqdm zstandard $(FOR_TORCH)

# The same units as in CMakeLists.txt, and one for the system's own files.
module_SOURCES := src/native/binding/module.cpp
binding_SOURCES := $(filter-out $(module_SOURCES),$(wildcard src/native/binding/*.cpp))
core_SOURCES := $(filter-out src/native/binding/% $(PLATFORM)/%,$(filter %.cpp,$(NATIVE)))

windows_SOURCES := $(wildcard $(PLATFORM)/windows/*.cpp) $(PLATFORM)/no_sharing.cpp
windows_TARGET := x86_64-windows-gnu
windows_WHEELS := --platform win_amd64
windows_CONDA := win-64
windows_INCLUDE := include
windows_LINK := $(OUT)/windows/python/libs/python312.lib

macos_SOURCES := $(wildcard $(PLATFORM)/posix/*.cpp) $(PLATFORM)/no_sharing.cpp
macos_TARGET := aarch64-macos.13.3
macos_WHEELS := --platform macosx_13_0_arm64
macos_CONDA := osx-arm64
macos_INCLUDE := include/python3.12
macos_LINK := -undefined dynamic_lookup

arm_SOURCES := $(wildcard $(PLATFORM)/posix/*.cpp $(PLATFORM)/linux/*.cpp)
arm_TARGET := aarch64-linux-gnu.2.28
arm_WHEELS := --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
arm_CONDA := linux-aarch64
arm_INCLUDE := include/python3.12

.DELETE_ON_ERROR:
.PHONY: cross-compile test-windows test-arm

$(ZIG):
	$(PIP) --target $(OUT)/zig ziglang==0.14.1

define system
$(1)_CXX = $(ZIG) c++ -target $($(1)_TARGET) -std=c++20 -O2 -g0 -fvisibility=hidden -ffp-contract=off \
  -isystem $(OUT)/$(1)/python/$($(1)_INCLUDE) -isystem $(OUT)/$(1)/numpy/numpy/_core/include \
  -isystem $(NANOBIND)/include -DNB_DOMAIN=relive

$(OUT)/$(1)/python:
	CONDA_OVERRIDE_OSX=13.3 CONDA_OVERRIDE_GLIBC=2.28 CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes \
	  --prefix $$@ --platform $($(1)_CONDA) --channel conda-forge --no-pyc python=3.12

$(OUT)/$(1)/numpy:
	$(PIP) --target $$@ $($(1)_WHEELS) "numpy>=2"

$(OUT)/$(1)/%.o: $(NATIVE) | $(ZIG) $(OUT)/$(1)/python $(OUT)/$(1)/numpy
	@printf '#include "$(CURDIR)/%s"\n' $$($$*_SOURCES) > $$(@:.o=.cpp)
	@$$($(1)_CXX) -Wall -Wextra -Wconversion -Wshadow -Wno-bitwise-instead-of-logical -Werror \
	  -Isrc/native -c $$(@:.o=.cpp) -o $$@

$(OUT)/$(1)/nanobind.o: | $(ZIG) $(OUT)/$(1)/python
	@$$($(1)_CXX) -fno-strict-aliasing -isystem $(NANOBIND)/ext/robin_map/include \
	  -c $(NANOBIND)/src/nb_combined.cpp -o $$@

$(OUT)/$(1)/kernel: $(foreach unit,binding core module $(1) nanobind,$(OUT)/$(1)/$(unit).o)
	@$$($(1)_CXX) -w -shared $$^ $($(1)_LINK) -o $$@
endef
$(foreach name,windows macos arm,$(eval $(call system,$(name))))

cross-compile: $(foreach name,windows macos arm,$(OUT)/$(name)/kernel)
	.venv/bin/mypy --platform win32 --cache-dir $(OUT)/windows/mypy
	.venv/bin/mypy --platform darwin --cache-dir $(OUT)/macos/mypy

# Copies the package to $(1), with the kernel of $(2) under the name $(3).
install = rm -rf $(1)/relive && cp -r src/relive $(1)/relive && cp $(OUT)/$(2)/kernel $(1)/relive/$(3)

# Checkpoints go both ways between this system and the one whose Python is $(1).
CROSSING = tests/platforms/crossing.py $(1) build/platforms/$@
define cross
.venv/bin/python $(call CROSSING,write)
$(1) $(call CROSSING,check) $(2)
$(1) $(call CROSSING,write) $(2)
.venv/bin/python $(call CROSSING,check)
endef

# Under Wine a thousand saves take many minutes, and no file is sparse.
WINDOWS_TESTS := -k "not thousand_saves and not the_free_space_counts" \
  $(addprefix tests/,core samplers views checkpoints archive cli platforms/test_windows.py)
WINDOWS_SITE := $(OUT)/windows/python/Lib/site-packages
# Wine's own C runtime lacks what NumPy 2 and JAX call, so they get Microsoft's, which Python brings.
# torch's OpenMP asks for a NUMA function that Wine lacks, unless it leaves threads unpinned.
RUNTIME := ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1
WINE := WINEPREFIX=$(OUT)/wine WINEDEBUG=-all KMP_AFFINITY=disabled wine
WINDOWS_PYTHON := WINEDLLOVERRIDES="$(RUNTIME)=n,b" $(WINE) $(OUT)/windows/python/python.exe

# Python's `_wmi` and `CopyFile2` abort under Wine 8, and its library can do without both.
$(OUT)/windows/packages.stamp: | $(OUT)/windows/python
	WINEDLLOVERRIDES="mscoree,mshtml=" $(WINE) winecfg -v win10
	$(PIP) --target $(WINDOWS_SITE) $(windows_WHEELS) $(PACKAGES) colorama tzdata
	$(PIP) --target $(WINDOWS_SITE) $(windows_WHEELS) --no-deps torch==2.13.0 $(OVER_TORCH)
	rm -f $(OUT)/windows/python/DLLs/_wmi.pyd
	echo 'import _winapi; del _winapi.CopyFile2' > $(WINDOWS_SITE)/wine.pth
	touch $@

# Python under Wine starts only if its output is a pipe or a terminal.
PIPED := < /dev/null 2>&1 | cat
test-windows: $(OUT)/windows/kernel $(OUT)/windows/packages.stamp
	$(call install,$(WINDOWS_SITE),windows,_kernel.pyd)
	$(call cross,$(WINDOWS_PYTHON),$(PIPED))
	$(WINDOWS_PYTHON) -m pytest -p no:cacheprovider $(or $(ARGUMENTS),$(WINDOWS_TESTS)) $(PIPED)

ARM_SITE := $(OUT)/arm/python/lib/python3.12/site-packages
QEMU := $(OUT)/arm/python/bin/emulated
# QEMU is ten times slower, and a test that measures memory would measure QEMU's.
ARM_TESTS := -m "not slow" tests/core --ignore=tests/core/test_memory.py --ignore=tests/core/test_costs.py

# Python takes this script for itself, so that the children of tests are emulated too.
# QEMU's own forks can hang on a lock of GLib's slice allocator, so that is turned off.
$(QEMU): | $(OUT)/arm/python
	printf '#!/bin/sh\nG_SLICE=always-malloc exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 $@ $(@D)/python "$$@"\n' > $@
	chmod +x $@

$(OUT)/arm/packages.stamp: | $(OUT)/arm/python
	$(PIP) --target $(ARM_SITE) $(arm_WHEELS) $(PACKAGES)
	$(PIP) --target $(ARM_SITE) $(arm_WHEELS) --no-deps torch==2.9.1 $(OVER_TORCH)  # later ones need CUDA
	touch $@

test-arm: $(OUT)/arm/kernel $(OUT)/arm/packages.stamp $(QEMU)
	$(call install,$(ARM_SITE),arm,_kernel.so)
	$(call cross,$(QEMU))
	$(QEMU) -m pytest -p no:cacheprovider $(or $(ARGUMENTS),$(ARM_TESTS))
