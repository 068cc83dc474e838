"""What the tests of the GPU share. tests/cuda/run and tests/cuda/simulate run them."""

import ctypes
import os

import pytest

from tremula._session import Session

needs_gpu = pytest.mark.skipif(os.getenv("TREMULA_DEVICE") != "cuda", reason="see tests/cuda/run")


def simulator():
    return "simulated" in os.getenv("LD_LIBRARY_PATH", "") and ctypes.CDLL("libtremula_cuda.so")


def counter(name):
    if not simulator():
        pytest.skip("only the simulator shows this")
    return ctypes.c_long.in_dll(simulator(), name)


def program_of(wrapper):
    """The lines of a poptorch model's program, once it has its kernels."""
    programs = {}
    Session(wrapper._executable.program.step.module, on_program=programs.__setitem__)
    return programs["fuse"].splitlines()
