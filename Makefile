# Everything is installed in .venv and built in build/.
SHELL := bash
PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)

# C tests run under these sanitizers; `make test SANITIZE=` does without.
SANITIZE ?= address,undefined
CMAKE_OPTIONS ?=
C_FILES = $(shell git ls-files '*.c' '*.h' '*.cuh' '*.hh')

.PHONY: demo test test-c test-python bench lint clean

demo: install-demo
	mkdir -p build/demo
	python examples/digits_popart.py --save build/demo
	tremula run build/demo/digits.onnx build/demo/digit.npy

test: test-c test-python

test-c: $(VENV)/bin/cmake
	cmake -S . -B build/c -DTREMULA_TESTS=ON -DTREMULA_SANITIZE=$(SANITIZE) $(CMAKE_OPTIONS)
	cmake --build build/c --parallel $$(nproc)
	TREMULA_CACHE_DIR=$(CURDIR)/build/cache ctest --test-dir build/c --output-on-failure

test-python: install-test
	TREMULA_CACHE_DIR=$(CURDIR)/build/cache OMP_NUM_THREADS=1 pytest -q -n auto --dist worksteal

bench: install-bench
	python bench/run.py --chart build/performance.svg
	python bench/jobs.py

# Needs clang-format and clang-tidy, and the compile commands that test-c leaves.
lint: install-lint
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	clang-format --dry-run --Werror $(C_FILES)
	python examples/digits_export.py build/digits
	printf '%s\n' $(filter %.c,$(C_FILES)) | \
	  xargs -n 1 -P $$(nproc) clang-tidy --quiet -p build/c --extra-arg=-I$(CURDIR)/cli \
	    --extra-arg=-I$(CURDIR)/build/digits/{step,classifier}/include

install-%: | $(VENV)/bin/python
	python -m pip install --quiet --disable-pip-version-check -C build-dir=build/wheel '.[$*]'

$(VENV)/bin/cmake: | $(VENV)/bin/python
	python -m pip install --quiet --disable-pip-version-check cmake

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf build $(VENV)
