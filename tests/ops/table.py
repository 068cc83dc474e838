"""The one table of op cases. Each cases_NAME.py beside this file adds its CASES to it."""

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from harness import run
from tremula._ir import Module


class Known:
    """An input that is a constant of the graph, as shapes and axes must be."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


@dataclass
class Case:
    op: str
    inputs: list  # Arrays, Known, or None for an omitted input.
    attrs: dict = field(default_factory=dict)
    # A function of the inputs' values. Without one, ONNX's reference evaluator is the judge.
    expected: Callable | None = None
    outputs: int = 1
    rtol: float = 1e-5
    atol: float = 1e-6
    # Why finite differences cannot check this case's gradient, if they cannot.
    no_gradient: str = ""

    @property
    def feeds(self):
        return [x for x in self.inputs if x is not None and not isinstance(x, Known)]

    def add_to(self, graph):
        """Adds the op, with a graph input for each feed, and gives its outputs."""

        def operand(x):
            if isinstance(x, Known):
                return graph.add_constant(x.value)
            return None if x is None else graph.add_input(x.shape, x.dtype)

        operands = [operand(x) for x in self.inputs]
        return graph.add_op(self.op, operands, self.attrs, outputs=self.outputs).outputs

    @np.errstate(all="ignore")
    def judge(self):
        values = [x.value if isinstance(x, Known) else x for x in self.inputs]
        if self.expected:
            result = self.expected(*values)
            return list(result) if isinstance(result, list | tuple) else [result]
        if not onnx.defs.has("Pack"):
            # Before onnx 1.24 the evaluator lacks ops and has faults. The reference back end, which
            # later ones check, then judges a device.
            with mock.patch.dict(os.environ, TREMULA_DEVICE="reference"):
                return run(module_of([self]), *self.feeds)
        feeds = {f"x{i}": x for i, x in enumerate(values) if x is not None}
        names = ["" if x is None else f"x{i}" for i, x in enumerate(values)]
        results = [f"y{i}" for i in range(self.outputs)]
        node = onnx.helper.make_node(self.op, names, results, **self.attrs)
        return ReferenceEvaluator(node).run(None, feeds)


def module_of(cases):
    """One module that holds them all, so that they compile together."""
    module = Module()
    module.main.set_outputs([y for case in cases for y in case.add_to(module.main)])
    return module


@functools.cache
def cases_by_family():
    return {
        path.stem.removeprefix("cases_"): importlib.import_module(f"ops.{path.stem}").CASES
        for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    }


@functools.cache
def cases_by_op():
    table = {}
    for cases in cases_by_family().values():
        for case in cases:
            table.setdefault(case.op, []).append(case)
    return table
