"""Building an exported library, and calling it as a C program would."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tremula._export import Exportable
from tremula._session import Session


class Failure(Exception):
    pass


class Compiled:
    """A bare module, in the place of a front end's model."""

    def __init__(self, module):
        self.module, self.session = module, Session(module, device="reference")

    def _for_export(self):
        return Exportable(self.module, self.session, [1] * len(self.session.streams))


def build(folder):
    """Gives a new folder with the library, its header and its weights."""
    for command in (["-S", folder, "-B", folder / "build"], ["--build", folder / "build", "-j2"]):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    copy = Path(tempfile.mkdtemp(dir=folder.parent))
    for name in ("build/libmodel.so", "include/model.h", "model.safetensors"):
        shutil.copy(folder / name, copy)
    return copy


class Library:
    def __init__(self, built, weights=None, threads=0):
        self.folder, self.header = built, (built / "model.h").read_text()
        self.functions = ctypes.CDLL(built / "libmodel.so")
        self.functions.model_error.restype = ctypes.c_char_p
        self.model = ctypes.c_void_p()
        path = bytes(weights or built / "model.safetensors")
        self._check(self.functions.model_open(path, threads, ctypes.byref(self.model)))

    def __del__(self):
        self.functions.model_close(self.model)

    def _check(self, code):
        if code:
            raise Failure(self.functions.model_error().decode())

    def call(self, function, *arguments):
        arguments = (x.ctypes if isinstance(x, np.ndarray) else x for x in arguments)
        self._check(getattr(self.functions, f"model_{function}")(self.model, *arguments))

    def run(self, *inputs, sizes=(), dtypes=None):
        """The outputs are float32, unless `dtypes` gives the type of each."""
        sizes = [np.array(sizes, np.int64)] if sizes else []
        ranks = {name: int(n) for name, n in re.findall(r"int64_t (\w+)\[(\d+)\];", self.header)}
        dims = np.empty(sum(ranks.values()) + 1, np.int64)
        self.call("get_shapes", *sizes, dims)
        shapes = dict(
            zip(ranks, np.split(dims, np.cumsum([*ranks.values()], 0, int)), strict=False)
        )
        names = re.findall(r"^ {4}\w+ \*(out_\w*)", self.header, re.MULTILINE)
        types = zip(names, dtypes or [np.float32] * len(names), strict=True)
        outputs = [np.empty(shapes.get(name, ()), dtype) for name, dtype in types]
        self.call("run", *sizes, *(np.asarray(x, order="C") for x in inputs), *outputs)
        return outputs
